"""The graph that a recording grows, and its reduction to the program that the outputs need."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from purepen._bridge.torch_to_jax.program import AtenCall, AtenProgram, Spec
from purepen._core.errors import UnsupportedCritic


@dataclass(slots=True, eq=False)
class Node:
    """An op, a tensor that is given (`source`), or something that cannot be replayed (`refusal`)."""

    op: str = ""
    args: tuple[Any, ...] = ()
    reads: Sequence["Value"] = ()
    results: tuple[Spec | None, ...] = ()
    source: Tensor | None = None
    refusal: str | None = None


Value = tuple[Node, int]
"""One of a node's results."""


class Linked(NamedTuple):
    program: AtenProgram
    captured: list[Tensor]
    connected: bool


class Graph:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.inputs = [Node(source=tensor) for tensor in inputs]
        self._nodes: list[Node] = []

    def step(
        self, op: str, args: tuple[Any, ...], reads: Sequence[Value], results: tuple[Spec | None, ...]
    ) -> Node:
        self._nodes.append(node := Node(op, args, reads, results))
        return node

    def capture(self, tensor: Tensor) -> Value:
        self._nodes.append(node := Node(source=tensor))
        return node, 0

    def refuse(self, message: str) -> Value:
        """A value that raises only if an output turns out to need it."""
        self._nodes.append(node := Node(refusal=message))
        return node, 0

    def link(self, outputs: Sequence[Value], device: str) -> Linked:
        needed = {node for node, _ in outputs}
        for node in reversed(self._nodes):
            if node in needed:
                needed.update([read for read, _ in node.reads])
        nodes = [node for node in self._nodes if node in needed]

        first = {node: number for number, node in enumerate(self.inputs)}
        captured = []
        for node in nodes:
            if node.refusal is not None:
                raise UnsupportedCritic(node.refusal)
            if node.source is not None:
                first[node] = len(first)
                captured.append(node.source)

        steps = []
        count = len(first)
        for node in nodes:
            if node.source is None:
                reads = tuple([first[read] + index for read, index in node.reads])
                steps.append(AtenCall(node.op, node.args, reads, node.results))
                first[node] = count
                count += len(node.results)

        program = AtenProgram(tuple(steps), tuple(first[node] + index for node, index in outputs), device)
        return Linked(program, captured, connected=not needed.isdisjoint(self.inputs))
