"""Walking an autograd graph."""

from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from purepen._core.arrays import Tree
from purepen._torch.compat.private import Node, pytree


def tracked(tensor: Tensor) -> Tensor:
    """`tensor` if it requires a gradient, else a new leaf that does."""
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


def fresh(tensor: Tensor) -> Tensor:
    """A copy with no history, which requires a gradient if `tensor` does."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def nodes_behind(tensors: Iterable[Tensor], besides: Iterable[Node] = ()) -> list[Node]:
    return behind((tensor.grad_fn for tensor in tensors), besides)


def behind(starts: Iterable[Node], besides: Iterable[Node] = ()) -> list[Node]:
    """With `starts` themselves. The walk stops at the nodes in `besides`."""
    seen = {None, *besides}
    nodes: list[Node] = list(set(starts) - seen)
    seen.update(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def children(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """Those of `nodes` that use each node's results."""
    found: dict[Node, list[Node]] = {}
    for node in nodes:
        for parent, _ in node.next_functions:
            found.setdefault(parent, []).append(node)
    return found


def after(starts: Iterable[Node], children: dict[Node, list[Node]]) -> set[Node]:
    """The nodes that were computed from the results of any of `starts`."""
    pending, found = list(starts), set[Node]()
    while pending:
        fresh = set(children.get(pending.pop(), ())) - found
        found |= fresh
        pending += fresh
    return found


def leaves_among(nodes: Iterable[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if hasattr(node, "variable")]


def reaches(nodes: Sequence[Node], tensors: Sequence[Tensor]) -> bool:
    """Whether any of `tensors` is among what the nodes were computed from."""
    return not {get_gradient_edge(tensor).node for tensor in tensors}.isdisjoint(nodes)


def comes_from(results: Tree, operands: Tree) -> bool:
    """Whether every gradient of `results` passes through `operands`."""
    ends, starts = (
        [t for t in pytree.tree_leaves(tree) if isinstance(t, Tensor)] for tree in (results, operands)
    )
    given = [get_gradient_edge(tensor).node for tensor in starts if tensor.requires_grad]
    return not leaves_among(nodes_behind(ends, given))
