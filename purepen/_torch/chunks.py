"""Drive an engine over a batch, whole or in chunks."""

from collections.abc import Iterator

import torch
from torch import Tensor

from purepen._objective import couples_samples
from purepen._pieces import Outcome, Piece, take
from purepen._plan import Job
from purepen._torch import arrays as xp
from purepen._torch import rng
from purepen._torch.attach import stored
from purepen._torch.call import Call, Engine, Solution
from purepen._torch.sources import accumulate


def solve_mean(engine: Engine, call: Call, size: int | None, differentiates: bool) -> Solution:
    """A scalar's solution, with the gradient already taken and every graph gone."""
    job, known = call.job, None
    if size is not None and differentiates and couples_samples(job.plan):
        with rng.forked(call.device):
            known = solve_mean(engine, call, size, differentiates=False).outcome.known
    gradients: list[Tensor | None] = []
    for piece in _own_pieces(call, size):
        if size is not None:
            weight = job.shared.weight  # its gradient needs every reading, which the last piece has
            shared = job.shared._replace(
                weight=weight if piece.last or isinstance(weight, float) else weight.detach()
            )
            piece = piece._replace(shared=shared, known=known)
        with call.sandbox.undo:
            outcome, pull, buffers = engine(call, piece, differentiates)
            if differentiates:
                accumulate(gradients, pull(None, False))
        known, outcome = outcome.known, outcome._replace(value=outcome.value.detach())
    return Solution(outcome, stored(gradients), buffers)


def solve_each(engine: Engine, call: Call, size: int | None, differentiates: bool) -> Solution:
    """The solution for one result a sample. The gradient has to wait for the caller's weights."""
    solutions = []
    for piece in _own_pieces(call, size):
        with call.sandbox.undo:
            solutions.append(engine(call, piece._replace(first=None, last=True), differentiates))
    outcome = joined([xp.tree_map(Tensor.detach, solution.outcome) for solution in solutions])
    pulls = [solution.pull for solution in solutions]

    def pull(cotangent: Tensor | None, again: bool) -> list[Tensor | None]:
        assert cotangent is not None
        gradients: list[Tensor | None] = []
        for part, share in zip(pulls, cotangent.split(size or len(cotangent)), strict=True):
            accumulate(gradients, part(share, again))
        return gradients

    return Solution(outcome, pull, solutions[-1].buffers)


def _own_pieces(call: Call, size: int | None) -> Iterator[Piece]:
    """With stand-ins for data that is differentiated, or that must outlive the call unchanged."""
    for piece in pieces(call.job, size):
        plain = call.request.detach and not call.sources.copies
        yield piece if plain else piece._replace(sites=xp.tree_map(call.sources.add_input, piece.sites))


def pieces(job: Job, size: int | None) -> Iterator[Piece]:
    if size is None:
        yield Piece(job.sites, job.shared)
        return
    counts = [visit.samples for visit in job.plan.visits]
    for start in range(0, max(counts), size):
        with torch.enable_grad():
            sites = [
                take(xp, site, count, start, start + size) if start < count else None
                for site, count in zip(job.sites, counts, strict=True)
            ]
        first = xp.word(start, job.sites[0].x[0])
        yield Piece(sites, job.shared, first, last=start + size >= max(counts))


def joined(outcomes: list[Outcome]) -> Outcome:
    return outcomes[0] if len(outcomes) == 1 else xp.tree_map(lambda *parts: torch.cat(parts), *outcomes)
