"""What splitting a batch, into chunks or single samples, does to a critic's scores and to its state."""

import contextlib
import functools
import math

import torch
from torch import Tensor

from purepen._core.evaluate import take
from purepen._core.points import points
from purepen._core.probe import REJECTIONS, Probe
from purepen._core.problem import Problem
from purepen._torch import arrays as xp
from purepen._torch.critics import extra_pass, output_aside
from purepen._torch.restore.state import State
from purepen._torch.run import Run


def refuse_if_unsplittable(run: Run, problem: Problem, *, per_sample: bool = False) -> None:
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
        forward = functools.partial(output_aside, run, problem.evaluations[0])
        inputs = xp.tree_map(Tensor.detach, (problem.batches[0].x, problem.batches[0].arrays))
        return Probe(
            xp, forward, lambda: run.generators.drew, inputs, problem.samples[0], lambda: run.seen.leaked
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


def advance_as_whole_batch(run: Run, problem: Problem) -> None:
    """Within `restored`: leave the critic as the problem's passes would have, had they not been split.

    Chunks are spared a pass on the whole batch if the state, like spectral norm's, ignores the data.
    """
    seen, run.is_replica = run.seen, True
    if not (seen.changed or seen.statistics):
        return None

    def passes(run: Run, start: int = 0, stop: int | None = None, factor: float | None = None) -> None:
        for evaluation, batch, samples in zip(
            problem.evaluations, problem.batches, problem.samples, strict=True
        ):
            part = take(xp, batch, samples, start, stop) if stop else batch
            with torch.no_grad():
                x = points(xp, problem.objective.kind, evaluation.place, part, problem.scalars)
                x = x if factor is None else [array * factor for array in x]
            extra_pass(run, evaluation, x, part.arrays)

    def state_after(start: int, stop: int, factor: float | None = None) -> State:
        with run.restored(keeps_state=True) as trial:
            passes(trial, start, stop, factor)
        return trial.state

    if problem.chunk_size and not (seen.statistics or seen.leaked) and min(problem.samples) > 2:
        with contextlib.suppress(*REJECTIONS):
            if state_after(0, 1).equals(state_after(1, 3, math.nan)):
                return passes(run, 0, 1)
    try:
        return passes(run)
    except REJECTIONS:
        if problem.method != "vmap":
            raise
    run.rewind()
    return passes(run, 0, 1)  # it takes nothing but one sample
