"""What splitting a batch, into chunks or single samples, does to a critic whose samples interact."""

from torch import Tensor

from purepen._core.errors import warn_batch_norm
from purepen._core.evaluation import Scores
from purepen._core.probe import Probe
from purepen._core.problem import Problem
from purepen._torch import arrays as xp
from purepen._torch.critics import scores_aside
from purepen._torch.engines.engine import Result
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.tensors import State


def refuse_interaction(sandbox: Sandbox, problem: Problem, needed_by: str) -> None:
    if xp.is_capturing(problem.data.device):
        raise ValueError(
            f"{needed_by} must read the critic's scores to check that samples do not interact, which "
            "cannot be done while a CUDA graph is being captured. Capture the call without it."
        )
    if problem.data.is_meta:
        return
    batch, generators, draws = problem.batches[0], sandbox.generators, sandbox.generators.draws

    def forward(x: list[Tensor], arrays: list[Tensor]) -> Scores:
        return scores_aside(sandbox, problem.evaluations[0], x, arrays)

    inputs = xp.tree_map(Tensor.detach, (batch.x, batch.arrays))
    probe = Probe(xp, forward, lambda: generators.draws > draws, inputs, problem.samples[0])
    probe.refuse_interaction(needed_by, problem.chunk_size)


def with_batch_statistics(sandbox: Sandbox, problem: Problem, result: Result) -> Result:
    """Warn of batch norm, and give the buffers the statistics that a split batch could not."""
    if sandbox.seen.batch_norm and problem.objective.warns_of_batch_norm:
        warn_batch_norm()
    if not (result.buffers and sandbox.seen.statistics and (problem.method == "vmap" or problem.chunk_size)):
        return result
    state = State()
    for evaluation, batch in zip(problem.evaluations, problem.batches, strict=True):
        if evaluation.advances_state:
            scores_aside(sandbox, evaluation, batch.x, batch.arrays, state)
    return result._replace(buffers=sandbox.named_buffers(state))
