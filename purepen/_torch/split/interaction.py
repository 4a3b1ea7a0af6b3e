"""What splitting a batch, into chunks or single samples, does to a critic's scores and to its state."""

import contextlib
import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from purepen._core.evaluate import take
from purepen._core.points import points
from purepen._core.probe import REJECTIONS, Probe
from purepen._core.problem import Problem
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.attempt import Attempt
from purepen._torch.compat import private
from purepen._torch.critics import TorchCritic, output_aside, undone
from purepen._torch.settings import NO_CHANGE
from purepen._torch.state import snapshot, stored


def refuse_if_unsplittable(attempt: Attempt, problem: Problem, *, per_sample: bool = False) -> None:
    """`method="vmap"` lets samples interact, since it is defined as each sample alone."""
    needed_by = "per_sample_grads" if per_sample else "chunk_size" if problem.chunk_size else None
    if not (needed_by or problem.is_split) or problem.data.is_meta:
        return
    joins_output = problem.is_split and problem.objective.kept
    splits_arrays = (
        problem.is_split and problem.samples[0] > 1 and any(batch.arrays for batch in problem.batches)
    )
    if not (needed_by or joins_output or (splits_arrays and not xp.is_capturing(problem.data.device))):
        return
    if xp.is_capturing(problem.data.device):
        raise ValueError(
            f"{needed_by or 'vmap'} must read the critic's output to check that the batch can be split, "
            "which cannot be done while a CUDA graph is being captured. Capture the call without it."
        )

    def probe_of(problem: Problem) -> Probe:
        forward = functools.partial(output_aside, attempt, problem.evaluations[0])
        inputs = xp.tree_map(Tensor.detach, (problem.batches[0].x, problem.batches[0].arrays))
        return Probe(
            xp,
            forward,
            lambda: attempt.generators.drew,
            inputs,
            problem.samples[0],
            lambda: attempt.seen.leaked,
        )

    probe = probe_of(problem)
    if needed_by:
        probe.refuse_interaction(needed_by, problem.chunk_size)
    else:
        probe.refuse_shared_arrays()
    for other in problem.with_other_arrays():
        probe_of(other).refuse_shared_arrays()
    if joins_output:
        probe.refuse_unjoinable_output()


def advance_as_whole_batch(attempt: Attempt, problem: Problem) -> None:
    """Leave the critic as the whole batch would have, in a block, after trials on parts of the batch.

    Chunks are spared a pass on the whole batch if the state, like spectral norm's, ignores the data.
    """
    seen, modules = attempt.seen, list(attempt.modules.all.values())
    changed = seen.changed or seen.statistics or (attempt.modules.scripted and snapshot.tensors_of(modules))
    if not (seen.written or (changed and problem.objective.advances_state)):
        return
    ways: list[tuple[int | None, bool]] = [(None, False), (None, True)]
    if problem.chunk_size and not seen.leaked and not seen.statistics and min(problem.samples) > 2:
        with contextlib.suppress(*REJECTIONS):
            if _equal(_state_after(attempt, problem, 0, 1), _state_after(attempt, problem, 1, 3, math.nan)):
                ways = [(1, False), (1, True)]
    if problem.method == "vmap":  # the critic may take nothing but one sample
        ways.append((1, True))

    # What the critic stores must have a graph, or a loss on it would be dropped in silence. That graph
    # saves no tensor, unless the critic fails for the lack: it then takes a gradient of its own.
    for stop, saves in ways:
        before = attempt.saved()
        saving = NO_CHANGE if saves or private.in_transform() else stored.saving_nothing()
        try:
            with attempt.generators.forked(), saving:
                for critic, x, arrays in _passes(attempt, problem, 0, stop):
                    critic.output(x, arrays) if torch.is_grad_enabled() else critic.untracked(x, arrays)
            return
        except REJECTIONS:
            if (stop, saves) == ways[-1]:
                raise
            before.restore()


def _passes(
    attempt: Attempt, problem: Problem, start: int, stop: int | None
) -> Iterator[tuple[TorchCritic, list[Tensor], list[Tensor]]]:
    """Each evaluation's critic and its arguments, for some of the samples or for all."""
    for evaluation, batch, samples in zip(problem.evaluations, problem.batches, problem.samples, strict=True):
        part = take(xp, batch, samples, start, stop) if stop else batch
        x = points(xp, problem.objective.kind, evaluation.place, part, problem.scalars)
        if attempt.traits.inner_gradient:
            x = list(map(graph.tracked, x))
        yield TorchCritic(attempt, evaluation, "batch"), x, part.arrays


def _state_after(
    attempt: Attempt, problem: Problem, start: int, stop: int, factor: float = 1
) -> list[object]:
    """The values that the modules hold after a trial on those samples, times `factor`."""
    with undone(attempt, []) as (trial, _), torch.no_grad():
        for critic, x, arrays in _passes(trial, problem, start, stop):
            critic.untracked([array * factor for array in x], arrays)
        found: list[object] = list(attempt.seen.written.values())
        for module in trial.modules.all.values():
            found += getattr(module, private.BUFFERS).values()
            for name, value in vars(module).items():
                if name not in private.MODULE_ATTRIBUTES and name not in private.RNN_CACHES:
                    found += snapshot.contents(value) if isinstance(value, list | dict | set) else [value]
        leaves = private.pytree.tree_leaves(found)
        return [
            leaf if isinstance(leaf, nn.Parameter) and leaf.requires_grad else xp.copy(leaf)
            for leaf in leaves
        ]


def _equal(ours: list[object], theirs: list[object]) -> bool:
    def same(a: object, b: object) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a is not b:
            return a.dtype == b.dtype and not a.is_meta and torch.equal(a, b)
        return a is b or (isinstance(a, int | float | str) and type(a) is type(b) and a == b)

    return len(ours) == len(theirs) and all(map(same, ours, theirs))
