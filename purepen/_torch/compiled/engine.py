"""Find or make the compiled code for a problem, and run it."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.options import Function
from purepen._core.problem import Problem
from purepen._core.trees import arrays_in, with_arrays
from purepen._torch import arrays as xp
from purepen._torch import eager
from purepen._torch.attach import Stored
from purepen._torch.compat import private
from purepen._torch.compiled.changes import Changes, split
from purepen._torch.compiled.reads import Reads
from purepen._torch.compiled.state import PythonState, layout, refused
from purepen._torch.compiled.tracing import CACHE_SIZE, Graph, compiled
from purepen._torch.engine import Result
from purepen._torch.generators import Position, rewound
from purepen._torch.run import Run
from purepen._torch.settings import NO_CHANGE, autocast_off
from purepen._torch.stand_ins import leaf_for

T = TypeVar("T")


@dataclasses.dataclass
class Entry:
    """Compiled code, and what a call would have learnt by running the critic.

    It keeps no tensor alive: each is known by its position among a call's inputs.

    Attributes:
        used: The inputs that the code reads.
        stood_in: Which of the tensors in the critic's Python state have an older graph, and so a stand-in.
        leaves: The inputs whose gradients the code returns, before the rest of its result.
        layout: That rest, with a zero for each tensor.
        wrappers, reached: Which DistributedDataParallel modules ran, and the inputs behind their outputs.
    """

    run: Callable[..., Sequence[Tensor]]
    used: list[int]
    stood_in: list[int]
    leaves: list[int]
    layout: Tree
    changes: Changes
    wrappers: list[int]
    reached: list[int]
    findings: dict[str, Any]
    draws: bool

    def outputs(self, used: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        with torch.no_grad(), autocast_off(device):
            return list(self.run(*used))

    def result(self, outputs: Sequence[Tensor], objects: Sequence[object]) -> Result:
        rest = iter(outputs[len(self.leaves) :])
        value, aux = with_arrays(xp, self.layout, rest)
        return Result(value, aux, self.changes.state(objects, rest))


_reads: collections.OrderedDict[Hashable, Reads] = collections.OrderedDict()
_entries: collections.OrderedDict[Hashable, Entry] = collections.OrderedDict()
_compiling = threading.RLock()  # torch's tracer keeps global state


def solve(run: Run, problem: Problem, *, differentiates: bool) -> Result:
    call = Call(run, problem, differentiates=differentiates)
    return call.run(*call.find())


def reads_of(critic_fn: Function) -> Reads:
    """Critics with the same code share theirs."""
    family = getattr(critic_fn, "__code__", None) or type(critic_fn).__qualname__
    return recent(_reads, family) or remember(_reads, family, Reads())


def in_tensors(problem: Problem, dtype: torch.dtype) -> Problem:
    """With its numbers as tensors, so that a new value is a new input to compiled code, and not new code."""
    as_tensor = functools.partial(xp.as_tensor, device=problem.data.device, dtype=dtype)
    return problem._replace(scalars=xp.tree_map(as_tensor, problem.scalars))


def arrays_of(problem: Problem) -> list[Tensor]:
    return arrays_in(xp, (problem.batches, problem.scalars))


class Call:
    """`given` are the inputs that lie outside the critic's state. A deferred gradient's cotangent is last."""

    def __init__(self, run: Run, problem: Problem, *, differentiates: bool) -> None:
        self.attempt, self.differentiates = run, differentiates
        self.deferred = differentiates and problem.objective.reduction == "none"
        self.device = problem.data.device
        # Not float64 unless the call is in it: some devices have none.
        double = any(t.dtype == torch.float64 for t in (*run.stand_ins.tensors, *problem.batches[0].x))
        self.dtype = torch.float64 if double else torch.float32
        self.problem = in_tensors(problem, self.dtype)
        self.given = [*run.stand_ins.tensors, *arrays_of(self.problem)]
        if self.deferred:
            self.given.append(problem.data.new_ones(problem.samples[0], dtype=xp.wide_dtype(problem.data)))

    def find(self) -> tuple[Entry, PythonState]:
        reads = reads_of(self.attempt.parameters.critic_fn)
        setting, state = self.setting(), self.state(reads)
        entry = recent(_entries, (setting, state.key))
        if entry is None:
            with _compiling:
                entry, state = self.compile(reads)
            remember(_entries, (setting, state.key), entry)
        return entry, state

    def state(self, reads: Reads) -> PythonState:
        parameters, functions = self.attempt.parameters, self.problem.objective.functions
        constants = [(e.score, e.arguments and e.arguments.leaves) for e in self.problem.evaluations]
        roots = parameters.critic_fn, parameters.constants, functions, constants, private.global_hooks()
        return PythonState(reads, parameters.originals, roots)

    def setting(self) -> Hashable:
        """Everything else that shapes the graph."""
        problem, first = self.problem, dict[int, int]()
        return (
            problem.objective.with_functions(lambda function: id),
            problem.method,
            self.attempt.rules.differences,
            self.attempt.plan.inner_gradient,
            self.attempt.plan.float16,
            self.differentiates,
            self.attempt.stand_ins.asked is None,
            tuple((e.place, e.structure, e.arguments and e.arguments.structure) for e in problem.evaluations),
            problem.is_split,
            self.attempt.parameters.structure,
            tuple((layout(tensor), first.setdefault(id(tensor), len(first))) for tensor in self.given),
            repr(xp.tree_map(lambda _: 0, (problem.batches, problem.scalars))),
            xp.autocast_dtype(self.device.type),
            torch.get_default_dtype(),
        )

    def run(self, entry: Entry, state: PythonState) -> Result:
        run, device, last = self.attempt, self.device, len(self.given) - 1
        inputs = self.inputs(state, entry.stood_in)
        for name, finding in entry.findings.items():
            setattr(run.seen, name, finding)
        run.modules.wrappers.add([state.wrappers[number] for number in entry.wrappers])
        run.modules.wrappers.reached.update(inputs[number] for number in entry.reached)
        leaves = [inputs[number] for number in entry.leaves]
        if self.deferred:
            start, inputs = Position(device), [tensor.detach().clone() for tensor in inputs]

        def outputs() -> list[Tensor]:
            return entry.outputs([inputs[number] for number in entry.used], device)

        first = outputs()
        result = entry.result(first, self.objects(state) if any(entry.changes) else ())

        def pullback(cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
            assert cotangent is not None
            inputs[last] = cotangent.contiguous()
            with rewound(device, to=start) if entry.draws else NO_CHANGE:
                return list(outputs()[: len(leaves)])

        return result._replace(
            leaves=leaves, pullback=pullback if self.deferred else Stored(list(first[: len(leaves)]))
        )

    def compile(self, reads: Reads) -> tuple[Entry, PythonState]:
        run, seen = self.attempt, dict[str, Tree]()
        objects: list[object] = []

        def compute() -> list[Tensor]:
            with run.generators.forked():
                result = eager.solve(run, self.problem, differentiates=self.differentiates)
                found = result.pullback(self.given[-1] if self.deferred else None, again=False)
            pairs = [
                (leaf, g.to_dense()) for leaf, g in zip(result.leaves, found, strict=False) if g is not None
            ]
            seen.update(leaves=[leaf for leaf, _ in pairs], layout=xp.tree_map(lambda _: 0, result[:2]))
            seen["changes"], changed = split(result.state, objects)
            outputs = (*(g for _, g in pairs), *arrays_in(xp, result[:2]), *changed)
            return [tensor.detach() for tensor in outputs]

        with reads.watching():
            compute()
        if any(tensor.requires_grad for tensor in run.seen.written):
            raise refused("it overwrites its parameters")
        if run.seen.thawed:
            raise refused("it unfreezes its parameters")
        state, count = self.state(reads), len(run.stand_ins.tensors)
        tracks = run.stand_ins.asked is None
        stood_in = [n for n, t in enumerate(state.tensors) if n >= count and tracks and not t.is_leaf]
        inputs, objects = self.inputs(state, stood_in), self.objects(state)
        by_id = {
            id(state.tensors[n]): leaf
            for n, leaf in zip(stood_in, inputs[len(inputs) - len(stood_in) :], strict=True)
        }
        run = run.bound(run.stand_ins._replace(by_id=run.stand_ins.by_id | by_id), run.rules)
        graph, after = Graph(compute, inputs, run.seen.written), self.state(reads)
        if after.key != state.key:  # harmless if it only counts or logs
            first, graph, after = graph, Graph(compute, inputs, run.seen.written), self.state(reads)
            if graph != first or list(map(id, self.objects(after))) != list(map(id, objects)):
                raise refused("its forward pass changes Python state that it depends on")

        kind, wrappers = self.problem.objective.kind, run.modules.wrappers
        if graph.draws and kind is not None and (kind.term == "difference" or run.rules.differences):
            raise refused(
                "it draws at random, and approx-r1 or a difference needs the same draws at each point"
            )
        numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
        if any(id(leaf) not in numbers for leaf in seen["leaves"]):
            raise refused("it uses a trainable tensor by a route that cannot be followed")
        entry = Entry(
            run=graph.checked(compiled(graph), inputs),
            used=graph.used,
            stood_in=stood_in,
            leaves=[numbers[id(leaf)] for leaf in seen["leaves"]],
            layout=seen["layout"],
            changes=seen["changes"],
            wrappers=[number for number, wrapper in enumerate(state.wrappers) if wrapper in wrappers.found],
            reached=[numbers[id(leaf)] for leaf in wrappers.reached if id(leaf) in numbers],
            findings=run.seen.findings(),
            draws=graph.draws,
        )
        return entry, after

    def objects(self, state: PythonState) -> list[object]:
        """All that a pass may change."""
        return [*self.attempt.parameters.tensors, *state.objects()]

    def inputs(self, state: PythonState, stood_in: list[int]) -> list[Tensor]:
        """Every tensor that the graph may read: the given ones, those found in the state, and stand-ins."""
        stand_ins = {leaf_for(state.tensors[n], requires_grad=True): state.tensors[n] for n in stood_in}
        self.attempt.stand_ins.origins.update(stand_ins)
        return [*self.given, *state.tensors[len(self.attempt.stand_ins.tensors) :], *stand_ins]


def recent(cache: collections.OrderedDict[Hashable, T], key: Hashable) -> T | None:
    value = cache.pop(key, None)
    return None if value is None else remember(cache, key, value)


def remember(cache: collections.OrderedDict[Hashable, T], key: Hashable, value: T) -> T:
    """The least recently used entry makes room."""
    cache[key] = value
    while len(cache) > CACHE_SIZE:
        cache.popitem(last=False)
    return value
