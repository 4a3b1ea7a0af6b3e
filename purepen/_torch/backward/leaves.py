"""The tensors that are owed a gradient, at which a call's graph ends. They are read off the graph."""

import contextlib
import gc
import threading
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor

from purepen._core.options import Function
from purepen._torch import graph
from purepen._torch.compat import private
from purepen._torch.compat.private import LeafNode, Node


class Leaves:
    """The graph that the passes have made since `first_node`, as far as it has been read.

    Attributes:
        own: The leaves that we made, which are owed nothing.
        found: The others.
        older: The nodes of graphs from before the call, as of an embedding that the critic closes over.
    """

    def __init__(self, first_node: int) -> None:
        self._first_node = first_node
        self.nodes: set[Node] = set()
        self._roots: list[Tensor] = []  # on older torch, a custom Function's node lives no longer than these
        self.own: list[Tensor] = []
        self.found: dict[Node, Tensor] = {}
        self.older: set[Node] = set()
        self.is_shared = False
        """Whether a backward pass may run on into a graph of the caller's, which must not be freed."""

    def read(self, tensors: Sequence[Tensor]) -> graph.Subgraph:
        """What is new of the graph behind `tensors`."""
        self._roots += tensors
        numbers = range(self._first_node, private.next_node_number())
        part = graph.Subgraph(tensors, numbers, self.nodes)
        others = [node for node in part.ends if type(node) is not LeafNode and node not in self.nodes]
        if not self.older.issuperset(others) and graph.reaches(graph.behind(others), self.own):
            # Activations after all, made on a thread that numbers its nodes apart.
            part, others = graph.Subgraph(tensors, range(2**64 - 1), self.nodes), []
            self.is_shared = True
        self.older.update(others)
        self.nodes.update(part.nodes)
        self.found.update({node: node.variable for node in part.ends if type(node) is LeafNode})  # type: ignore[attr-defined]
        return part

    def forget(self) -> None:
        """The nodes and leaves, which keep their tensors alive."""
        self.nodes, self._roots, self.own, self.found = set(), [], [], {}

    def owed(self, holders: Sequence[object], *, cuts: bool) -> list[Tensor]:
        """The leaves, and the tensors at which older graphs are entered, sought among the `holders`.

        Unless that `cuts` those graphs off cleanly, the gradient goes through them to their own leaves.
        """
        own = set(map(id, self.own))
        leaves = [leaf for leaf in self.found.values() if leaf.requires_grad and id(leaf) not in own]
        if not self.older:
            return leaves
        behind = graph.behind(parent for node in self.older for parent, _ in node.next_functions)
        if cuts and self.older.isdisjoint(behind) and self.found.keys().isdisjoint(behind):
            edges = {edge for node in self.nodes for edge in node.next_functions if edge[0] in self.older}
            if len(entered := _tensors_at(edges, holders)) == len(edges):
                return leaves + entered
        self.is_shared = True
        return list(dict.fromkeys(leaves + graph.leaves_among(behind)))


def _tensors_at(edges: Collection[tuple[Node, int]], holders: Sequence[object]) -> list[Tensor]:
    """A graph does not know its tensors, so this follows references outwards, nearest first.

    It asks for types, since `isinstance` would run the code of a proxy that it meets.
    """
    found: dict[tuple[Node, int], Tensor] = {}
    seen, ring = set[int](), list[Any](holders)
    while ring and len(found) < len(edges) and len(seen) < 100_000:
        fresh = {id(item): item for item in ring if id(item) not in seen}
        seen.update(fresh)
        for item in fresh.values():
            if issubclass(type(item), Tensor) and (edge := (item.grad_fn, item.output_nr)) in edges:
                found[edge] = item
        ring = gc.get_referents(
            *(item for item in fresh.values() if not issubclass(type(item), type | types.ModuleType))
        )
    return list(found.values())


class _Muted:
    """A gradient hook that does nothing on the threads whose pass is ours."""

    def __init__(self, hook: Function) -> None:
        self.hook, self.threads = hook, list[int]()

    def __call__(self, gradient: Tensor) -> Tensor | None:
        return None if threading.get_ident() in self.threads else self.hook(gradient)


_lock = threading.RLock()


@contextlib.contextmanager
def hooks_muted(tensors: Sequence[Tensor]) -> Iterator[None]:
    """Silence the tensors' gradient hooks, which would fire again as `backward()` delivers the gradient."""
    muted, thread = list[tuple[dict[int, Function], int, _Muted]](), threading.get_ident()
    retained = [(tensor, tensor.grad) for tensor in tensors if tensor.retains_grad]
    try:
        with _lock:
            for tensor in tensors:
                hooks = private.hooks_of(tensor)
                for key in list(hooks):
                    hook = old if isinstance(old := hooks[key], _Muted) else _Muted(old)
                    muted.append((hooks, key, hook))
                    hook.threads.append(thread)
                    hooks[key] = hook
        yield
    finally:
        with _lock:
            for hooks, key, hook in muted:
                hook.threads[:] = [other for other in hook.threads if other != thread]
                if not hook.threads and key in hooks:
                    hooks[key] = hook.hook
        for tensor, gradient in retained:
            tensor.grad = gradient
