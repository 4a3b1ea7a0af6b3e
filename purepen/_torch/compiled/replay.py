"""Dynamo's graph as a critic and as the user's losses, which the engine runs like any others."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node, map_arg

from purepen._core.annealing import with_numbers
from purepen._core.arrays import Tree
from purepen._core.evaluation import Batch, Evaluation, Scalars
from purepen._core.objectives import OnPacked
from purepen._core.problem import Problem
from purepen._core.samples import Segments
from purepen._core.trees import Hole, Packed, Skeleton
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument
from purepen._torch.compat import dynamo
from purepen._torch.compiled import script
from purepen._torch.compiled.causes import Uncompilable


class Name(str):
    """Heads a list of tensors that stands for the tree which `script.passes` returns under this name."""


class Stretches(NamedTuple):
    """A graph, cut at its marks.

    Attributes:
        start: The nodes up to the problem's mark.
        by_name: Those of each pass and of each loss, which end in its `returned`.
        end: The rest, which end in the graph's output.
    """

    module: GraphModule
    start: list[Node]
    by_name: dict[str, list[Node]]
    end: list[Node]

    @staticmethod
    def of(module: GraphModule) -> "Stretches":
        for part in module.modules():
            if isinstance(part, GraphModule):
                _make_runnable(part)
        start, by_name, nodes = [], {}, list[Node]()
        for node in module.graph.nodes:
            nodes += [] if node.op == "placeholder" else [node]
            if node.target is script.problem:
                start, nodes = nodes, []
            elif node.target is script.returned:
                by_name[str(node.args[0])], nodes = nodes, []
        return Stretches(module, start, by_name, nodes)


def _make_runnable(module: GraphModule) -> None:
    """Give the graph the real `apply` of each custom Function, and make its checkpoints plain calls."""
    graph, starts = module.graph, list[int]()
    for number, node in enumerate(nodes := list(graph.nodes)):
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            node.target, node.kwargs = operator.call, {}
        elif node.target is script.aside:
            starts.append(number)
        elif apply := getattr(node.target, "stands_for", None):
            node.target, node.args = apply, node.args[1:]
            aside = nodes[starts.pop() : number]
            # It stays if the Function left one of its tensors somewhere.
            if not starts and all(set(aside).issuperset(other.users) for other in aside):
                for other in reversed(aside):
                    graph.erase_node(other)
    module.recompile()


class Replay(Interpreter):
    """Runs the graph for one call, on `inputs`. Its `outputs` are what the passes returned."""

    def __init__(self, stretches: Stretches, inputs: Sequence[Argument]) -> None:
        super().__init__(stretches.module, garbage_collect_values=False)
        self._stretches, self.outputs = stretches, list[Tensor]()
        self.env = dict(zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True))

    def problem(self, like: Problem) -> Problem:
        """`like` on the inputs' arrays, with the graph for all of the user's code."""
        fields, scalars, numbers = self._run(self._stretches.start)
        batches = [Batch._make([*map(_plain, own[:-1]), own[-1] and Segments(*own[-1])]) for own in fields]
        return like._replace(
            objective=with_numbers(like.objective, numbers).with_functions(
                lambda function: OnPacked(function.name, functools.partial(self._loss, function.name))  # type: ignore[attr-defined]
            ),
            evaluations=list(map(self._evaluation, like.evaluations, batches)),
            batches=batches,
            scalars=Scalars(*map(_plain, scalars)),
        )

    def critic(self, params: object, data: Tree, place: str, *arrays: Tensor) -> Tree:
        _, scores, whole = self._run(self._stretches.by_name[place], [*xp.flatten(data)[0], *arrays])
        self._scores = _plain(scores)
        self.outputs += whole
        return [Name(place), *whole]

    def rest(self) -> Sequence[Argument]:
        """The graph's own outputs, from which Dynamo's code makes its side effects."""
        return self._run(self._stretches.end)[0]

    def _evaluation(self, like: Evaluation, batch: Batch) -> Evaluation:
        leaves = like.place, *[Hole.ARRAY] * len(batch.arrays)
        return dataclasses.replace(
            like,
            arguments=Skeleton(xp, xp.flatten((leaves, {}))[1], leaves),
            score=lambda output: self._scores,
            segments=batch.segments and batch.segments.sizes.shape[0],
        )

    def _loss(self, name: str, *arguments: Tree) -> Tree:
        """The critic's outputs reach it within the graph, so it is given only the last of its arguments."""
        nodes, tensors = self._stretches.by_name[name], script.tensors_in(arguments)
        count = sum(node.target is script.given for node in nodes)
        _, value, aux = self._run(nodes, tensors[len(tensors) - count :])
        return value, [Name(name), *aux]

    def _run(self, nodes: Sequence[Node], tensors: Sequence[Tensor] = ()) -> Argument:
        """The last node's arguments."""
        remaining = iter(tensors)
        for node in nodes[:-1]:
            try:
                if node.target in dynamo.SETTING_MEMORY:
                    raise Uncompilable("it gives a tensor other memory, where `copy_` would compile")
                self.env[node] = next(remaining) if node.target is script.given else self.run_node(node)
            except Exception as error:
                error.add_note(node.stack_trace or "")
                raise
        return map_arg(nodes[-1].args, self.env.__getitem__)


def named(tree: Tree, replace: Argument) -> Tree:
    """The tree, with `replace(name, arrays)` for each `Packed` that a `Name` heads."""
    if type(tree) is Packed:
        first = next(iter(tree.skeleton.leaves), None)
        return replace(str(first), tree.arrays) if isinstance(first, Name) else tree
    if not isinstance(tree, list | tuple):
        return tree
    children = map(named, tree, itertools.repeat(replace))
    return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)


def _plain(value: Tree) -> Tree:
    """FX has lists of its own."""
    return list(value) if isinstance(value, list) else value
