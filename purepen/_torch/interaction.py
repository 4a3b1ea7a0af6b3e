"""What splitting a batch, into chunks or single samples, does to a critic's scores and to its state."""

import contextlib
import math

from torch import Tensor

from purepen._core.evaluate import take
from purepen._core.evaluation import Output
from purepen._core.probe import REJECTIONS, Probe
from purepen._core.problem import Problem
from purepen._torch import arrays as xp
from purepen._torch.critics import output_aside
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.state import State


def refuse_if_unsplittable(sandbox: Sandbox, problem: Problem, *, per_sample: bool = False) -> None:
    """`method="vmap"` lets samples interact, since it is defined as each sample alone."""
    needed_by = "per_sample_grads" if per_sample else "chunk_size" if problem.chunk_size else None
    joins_output = problem.is_split and problem.objective.kept
    if not (needed_by or joins_output) or problem.data.is_meta:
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
    probe = Probe(xp, forward, lambda: generators.draws > draws, inputs, problem.samples[0])
    if needed_by:
        probe.refuse_interaction(needed_by, problem.chunk_size)
    if joins_output:
        probe.refuse_unjoinable_output()


def state_of_whole_batch(sandbox: Sandbox, problem: Problem) -> State:
    """Chunks are spared a pass on all of it if the state, like spectral norm's, ignores the data."""

    def after(start: int = 0, stop: int | None = None, factor: float | None = None) -> State:
        state = State()
        for evaluation, batch, samples in zip(
            problem.evaluations, problem.batches, problem.samples, strict=True
        ):
            if evaluation.advances_state:
                x, arrays = take(xp, (batch.x, batch.arrays), samples, start, stop or samples)
                output_aside(
                    sandbox, evaluation, x if factor is None else [a * factor for a in x], arrays, state
                )
        return state

    if problem.chunk_size and not sandbox.seen.statistics and min(problem.samples) > 2:
        with contextlib.suppress(*REJECTIONS):
            if (state := after(0, 1)).equals(after(1, 3, math.nan)):
                return state
    if problem.method == "vmap":
        with contextlib.suppress(*REJECTIONS):
            return after()
        return after(0, 1)  # it takes nothing but one sample
    return after()
