"""Walking an autograd graph."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Container, Iterable, Sequence

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from purepen._core.arrays import Tree
from purepen._torch import arrays as xp
from purepen._torch.compat import private, trees
from purepen._torch.compat.private import LeafNode, Node

_node_of_edge = operator.itemgetter(0)


def tracked(tensor: Tensor) -> Tensor:
    """`tensor` if it requires a gradient, else a new leaf that does."""
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


def fresh(tensor: Tensor) -> Tensor:
    """A copy with no history, which requires a gradient if `tensor` does."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def nodes_behind(tensors: Iterable[Tensor], besides: Iterable[Node] = ()) -> list[Node]:
    return behind((tensor.grad_fn for tensor in tensors), besides)


def behind(starts: Iterable[Node], besides: Iterable[Node] = ()) -> list[Node]:
    """The nodes behind `starts`, and those themselves. The walk stops at the nodes in `besides`."""
    seen = {None, *besides}
    nodes: list[Node] = list(set(starts) - seen)
    seen.update(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def leaves_among(nodes: Iterable[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if type(node) is LeafNode]  # type: ignore[attr-defined]


def edges(tensors: Iterable[Tensor]) -> list[Node]:
    """The node that each one's gradient goes to."""
    return [get_gradient_edge(tensor).node for tensor in tensors if tensor.requires_grad]


def node_of(end: object) -> Node:
    """The node of a tensor or a gradient edge. None for anything that `autograd.grad` would refuse."""
    if isinstance(end, GradientEdge):
        return end.node
    if not (isinstance(end, Tensor) and end.requires_grad):
        return None
    return end.grad_fn or get_gradient_edge(end).node


def reaches(nodes: Iterable[Node], tensors: Sequence[Tensor]) -> bool:
    """Whether any of `tensors` is among what the nodes were computed from."""
    return not set(edges(tensors)).isdisjoint(nodes)


def comes_from(results: Tree, operands: Tree) -> bool:
    """Whether every gradient of `results` passes through `operands`."""
    return not leaves_among(nodes_behind(trees.tensors(results), edges(trees.tensors(operands))))


def copy_saved(nodes: Iterable[Node], addresses: Container[int]) -> None:
    """Give the nodes their own copies of what they saved in that memory, which is about to change."""
    copies: dict[object, Tensor] = {}

    def copied(tensor: Tensor) -> Tensor:
        view = xp.view_of_memory(tensor)
        return copies[view] if view in copies else copies.setdefault(view, tensor.detach().clone())

    for node in nodes:
        with contextlib.suppress(RuntimeError):  # it has its copy, or the user's hooks keep one
            for handle, tensor in private.saved_tensors(node):
                if xp.address(tensor) in addresses:
                    with contextlib.suppress(RuntimeError):
                        handle.register_hooks(copied, lambda copy: copy)
    copies.clear()


class Subgraph:
    """The nodes behind `tensors` that have those `numbers`, less those `besides`.

    Attributes:
        nodes: In no order.
        ends: Their parents that lie outside the part: leaves, and nodes of other numbers.
    """

    def __init__(self, tensors: Iterable[Tensor], numbers: range, besides: Container[Node] = ()) -> None:
        self.nodes, self.ends = nodes, ends = list[Node](), list[Node]()
        pending: list[Node] = list({tensor.grad_fn for tensor in tensors} - {None})
        seen, first, stop = {None, *pending}, numbers.start, numbers.stop
        for node in pending:
            if type(node) is LeafNode or node in besides or not first <= private.node_number(node) < stop:
                ends.append(node)
                continue
            nodes.append(node)
            for parent, _ in node.next_functions:
                if parent not in seen:
                    seen.add(parent)
                    pending.append(parent)

    @functools.cached_property
    def parents(self) -> dict[Node, list[Node]]:
        """Each node's parents, in the order in which the nodes were made. So each follows its parents."""
        order = sorted(self.nodes, key=private.node_number)
        return {node: list(filter(None, map(_node_of_edge, node.next_functions))) for node in order}

    def edges(self, tensors: Sequence[Tensor]) -> list[Node]:
        """`edges`, without the op that it takes to find a leaf's."""
        leaves = [node for node in self.ends if type(node) is LeafNode]
        return [t.grad_fn or next((node for node in leaves if node.variable is t), None) for t in tensors]  # type: ignore[attr-defined]

    def first_activation(self, rows: int) -> list[GradientEdge]:
        """The edge to the earliest result that has the batch axis, if there is one."""
        batched = (node for node in self.parents if private.output_shapes(node)[0][:1] == (rows,))
        return [GradientEdge(node, 0) for node in itertools.islice(batched, 1)]

    def after(self, starts: Iterable[Node]) -> set[Node]:
        """`starts`, and the nodes that were computed from them."""
        found = set(starts)
        for node, parents in self.parents.items():
            if not found.isdisjoint(parents):
                found.add(node)
        return found

    def behind(self, starts: Iterable[Node]) -> set[Node]:
        """`starts`, and the nodes that they were computed from."""
        found = set(starts)
        for node, parents in reversed(self.parents.items()):
            if node in found:
                found.update(parents)
        return found
