"""What splitting a batch, into chunks or single samples, does to a critic's scores and to its state."""

import contextlib
import math

import torch
from torch import Tensor

from purepen._core.evaluate import take
from purepen._core.evaluation import Output
from purepen._core.points import points
from purepen._core.probe import REJECTIONS, Probe
from purepen._core.problem import Problem
from purepen._torch import arrays as xp
from purepen._torch.critics import output_aside
from purepen._torch.sandbox import stashes
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.state import State


def refuse_if_unsplittable(sandbox: Sandbox, problem: Problem, *, per_sample: bool = False) -> None:
    """`method="vmap"` lets samples interact, since it is defined as each sample alone."""
    needed_by = "per_sample_grads" if per_sample else "chunk_size" if problem.chunk_size else None
    joins_output = problem.is_split and problem.objective.kept
    splits_arrays = problem.is_split and problem.samples[0] > 1 and problem.batches[0].arrays
    if not (needed_by or joins_output or (splits_arrays and not xp.is_capturing(problem.data.device))):
        return
    if problem.data.is_meta:
        return
    if xp.is_capturing(problem.data.device):
        raise ValueError(
            f"{needed_by or 'vmap'} must read the critic's output to check that the batch can be split, "
            "which cannot be done while a CUDA graph is being captured. Capture the call without it."
        )
    batch, generators, draws = problem.batches[0], sandbox.generators, sandbox.generators.draws

    def forward(x: list[Tensor], arrays: list[Tensor]) -> Output:
        return output_aside(sandbox, problem.evaluations[0], x, arrays)

    inputs = xp.tree_map(Tensor.detach, (batch.x, batch.arrays))
    probe = Probe(
        xp, forward, lambda: generators.draws > draws, inputs, problem.samples[0], lambda: sandbox.seen.leaked
    )
    if needed_by:
        probe.refuse_interaction(needed_by, problem.chunk_size)
    elif splits_arrays:
        probe.refuse_shared_arrays()
    if joins_output:
        probe.refuse_unjoinable_output()


def state_of_whole_batch(sandbox: Sandbox, problem: Problem) -> State:
    """What the problem's passes would have left, had they not been split."""
    if not (sandbox.seen.changed or sandbox.seen.statistics):
        return State()
    return stashes.mark_spent(_state_by_extra_passes(sandbox, problem), sandbox.seen)


def _state_by_extra_passes(sandbox: Sandbox, problem: Problem) -> State:
    """Chunks are spared a pass on the whole batch if the state, like spectral norm's, ignores the data."""

    def after(start: int = 0, stop: int | None = None, factor: float | None = None) -> State:
        state = State()
        for evaluation, batch, samples in zip(
            problem.evaluations, problem.batches, problem.samples, strict=True
        ):
            part = take(xp, batch, samples, start, stop) if stop else batch
            with torch.no_grad():
                x = points(xp, problem.objective.kind, evaluation.place, part, problem.scalars)
                x = x if factor is None else [array * factor for array in x]
            output_aside(sandbox, evaluation, x, part.arrays, state)
        return state

    if (
        problem.chunk_size
        and not (sandbox.seen.statistics or sandbox.seen.leaked)
        and min(problem.samples) > 2
    ):
        with contextlib.suppress(*REJECTIONS):
            if (state := after(0, 1)).equals(after(1, 3, math.nan)):
                return state
    if problem.method == "vmap":
        with contextlib.suppress(*REJECTIONS):
            return after()
        return after(0, 1)  # it takes nothing but one sample
    return after()
