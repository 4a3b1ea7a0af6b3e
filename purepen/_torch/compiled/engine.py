"""Find or make the compiled code for a piece, and run it."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from purepen._pieces import Piece
from purepen._torch import arrays as xp
from purepen._torch import eager, private, rng
from purepen._torch.call import Call, Solution
from purepen._torch.compiled.reads import Reads
from purepen._torch.compiled.state import State, layout, refused
from purepen._torch.compiled.tracing import CACHE_SIZE, Graph, compiled
from purepen._torch.settings import autocast_off


@dataclasses.dataclass
class Entry:
    """Compiled code, and what a call would have learnt by running the critic. Tensors go by number."""

    run: Callable[..., Sequence[Tensor]]
    used: list[int]
    captured: list[int]
    escaped: list[int]
    leaves: list[int]
    layout: Any
    buffer_names: list[str]
    wrappers: list[int]
    reached: list[int]
    saw: tuple[bool, bool]
    draws: bool


_reads: collections.OrderedDict[Hashable, Reads] = collections.OrderedDict()
_entries: collections.OrderedDict[Hashable, Entry] = collections.OrderedDict()


def solve(call: Call, piece: Piece, differentiates: bool) -> Solution:
    # Not float64 unless the call is in it: some devices have none.
    double = any(t.dtype == torch.float64 for t in (*call.sandbox.tensors, *call.job.sites[0].x))
    dtype = torch.float64 if double else torch.float32
    shared, first = xp.tree_map(lambda n: xp.as_tensor(n, call.device, dtype), (piece.shared, piece.first))
    piece = piece._replace(shared=shared, first=first)
    given = [*call.sandbox.tensors, *_tensors_in(piece)]
    if differentiates and call.job.plan.reduction == "none":  # the last input is then the cotangent
        x = piece.sites[0].x[0]  # type: ignore[union-attr]
        given.append(x.new_ones(len(x) // call.job.plan.pack, dtype=xp.wide_dtype(x)))
    critic = call.request.critic_fn
    family = getattr(critic, "__code__", None) or type(critic).__qualname__
    reads = _recent(_reads, family, None) or _recent(_reads, family, Reads())
    setting = _setting(call, piece, given, differentiates)
    state = _state(call, reads)
    entry = _recent(_entries, (setting, state.key), None)
    if entry is None:
        entry, state = _make_entry(call, piece, given, differentiates, reads)
        _recent(_entries, (setting, state.key), entry)
    return _run(call, entry, state, given, differentiates)


def _run(call: Call, entry: Entry, state: State, given: list[Tensor], differentiates: bool) -> Solution:
    inputs = _inputs(call, state, given, entry.captured, entry.escaped)
    sandbox, deferred = call.sandbox, differentiates and call.job.plan.reduction == "none"
    sandbox.watch.saw_batch_norm, sandbox.watch.saw_statistics = entry.saw
    sandbox.wrappers.add([state.wrappers[number] for number in entry.wrappers])
    sandbox.wrappers.reached.update(id(inputs[number]) for number in entry.reached)
    leaves = [id(inputs[number]) for number in entry.leaves]
    if entry.draws:
        rng.before_draw()
    if deferred:
        draws, inputs = rng.State(call.device), [tensor.detach().clone() for tensor in inputs]

    def run() -> list[Tensor]:
        with torch.no_grad(), autocast_off(call.device):
            return list(entry.run(*[inputs[number] for number in entry.used]))

    outputs = run()
    gradients, rest = outputs[: len(leaves)], iter(outputs[len(leaves) :])

    def pull(cotangent: Tensor | None, again: bool) -> list[Tensor | None]:
        found = gradients
        if cotangent is not None:
            inputs[len(given) - 1] = cotangent.contiguous()
            with rng.forked(call.device):
                draws.restore()
                found = run()
        by_leaf = dict(zip(leaves, found, strict=False))
        return [by_leaf.get(id(leaf)) for leaf in call.sources.leaves]

    outcome = xp.tree_map(lambda _: next(rest), entry.layout)
    return Solution(outcome, pull, dict(zip(entry.buffer_names, rest, strict=True)))


def _make_entry(
    call: Call, piece: Piece, given: list[Tensor], differentiates: bool, reads: Reads
) -> tuple[Entry, State]:
    cotangent = given[-1] if differentiates and call.job.plan.reduction == "none" else None
    seen: dict[str, Any] = {}

    def compute() -> list[Tensor]:
        with rng.forked(call.device):
            outcome, pull, buffers = eager.solve(call, piece, differentiates)
            found = pull(cotangent, False) if differentiates else []
        pairs = [(leaf, g) for leaf, g in zip(call.sources.leaves, found, strict=False) if g is not None]
        seen.update(
            leaves=[leaf for leaf, _ in pairs], layout=xp.tree_map(lambda _: 0, outcome), names=list(buffers)
        )
        return [
            tensor.detach() for tensor in (*(g for _, g in pairs), *_tensors_in(outcome), *buffers.values())
        ]

    with reads.watching():
        compute()
    if call.sandbox.undo:
        raise refused("it overwrites its parameters")
    state = _state(call, reads)
    found = list(enumerate(state.tensors))[len(call.sandbox.parameters.tensors) :]
    captured = [number for number, tensor in found if id(tensor) in call.sources.stand_ins]
    escaped = [
        n for n, tensor in enumerate(state.tensors) if any(tensor is other for other in call.sources.escaped)
    ]
    inputs = _inputs(call, state, given, captured, escaped)
    graph = Graph(compute, inputs)
    after = _state(call, reads)
    if after.key != state.key:  # harmless if it only counts or logs
        graph, first = Graph(compute, inputs), graph
        after = _state(call, reads)
        if graph != first or list(map(id, after.tensors)) != list(map(id, state.tensors)):
            raise refused("its forward pass changes Python state that it depends on")

    if graph.draws and call.job.plan.kind and call.job.plan.kind.term == "difference":
        raise refused("it draws at random, and approx-r1 needs the same draws at both of its points")
    numbers = {id(tensor): number for number, tensor in enumerate(inputs)}
    if any(id(leaf) not in numbers for leaf in seen["leaves"]):
        raise refused("it uses a trainable tensor by a route that cannot be followed")
    watch, wrappers = call.sandbox.watch, call.sandbox.wrappers
    entry = Entry(
        run=graph.checked(compiled(graph), inputs),
        used=graph.used,
        captured=captured,
        escaped=escaped,
        leaves=[numbers[id(leaf)] for leaf in seen["leaves"]],
        layout=seen["layout"],
        buffer_names=seen["names"],
        wrappers=[number for number, wrapper in enumerate(state.wrappers) if wrapper in wrappers.found],
        reached=[numbers[leaf] for leaf in wrappers.reached if leaf in numbers],
        saw=(watch.saw_batch_norm, watch.saw_statistics),
        draws=graph.draws,
    )
    return entry, after


def _inputs(
    call: Call, state: State, given: list[Tensor], captured: list[int], escaped: list[int]
) -> list[Tensor]:
    """Every tensor that the graph may read: the given ones, those found in the state, and stand-ins."""
    sources, tensors = call.sources, state.tensors
    sources.adopt_tensors([tensors[number] for number in escaped])
    found = tensors[len(call.sandbox.parameters.tensors) :] + [tensors[number] for number in escaped]
    return [*given, *found, *(sources.stand_in(tensors[number]) for number in captured)]


def _state(call: Call, reads: Reads) -> State:
    request, parameters = call.request, call.sandbox.parameters
    constants = [caller.arguments.leaves for caller in call.job.callers]
    roots = (
        request.critic_fn,
        parameters.constants,
        request.score,
        request.loss,
        constants,
        private.global_hooks(),
    )
    return State(reads, parameters.originals, roots)


def _setting(call: Call, piece: Piece, given: list[Tensor], differentiates: bool) -> Hashable:
    """Everything else that shapes the graph."""
    device, job = call.device, call.job
    first: dict[int, int] = {}
    return (
        job.plan._replace(loss="function" if callable(job.plan.loss) else job.plan.loss),
        call.request.method,
        call.sandbox.parameters.differentiates_inside,
        differentiates,
        call.sources.tracks,
        piece.last,
        tuple(site is None for site in piece.sites),
        tuple(
            (caller.structure, caller.arguments.structure, caller.arguments.slots) for caller in job.callers
        ),
        call.sandbox.parameters.structure,
        tuple((layout(tensor), first.setdefault(id(tensor), len(first))) for tensor in given),
        tuple(tuple(map(len, site[:5])) for site in piece.sites if site),
        xp.autocasts(job.sites[0].x[0]) and torch.get_autocast_dtype(device.type),
        torch.get_default_dtype(),
    )


def _tensors_in(tree: Any) -> list[Tensor]:
    found: list[Any] = []
    xp.tree_map(found.append, tree)
    return [item for item in found if isinstance(item, Tensor)]


def _recent(cache: collections.OrderedDict[Hashable, Any], key: Hashable, value: Any) -> Any:
    """Store `value`, or look up if it is None. The least recently used entry makes room."""
    value = cache.pop(key, None) if value is None else value
    if value is not None:
        cache[key] = value
        while len(cache) > CACHE_SIZE:
            cache.popitem(last=False)
    return value
