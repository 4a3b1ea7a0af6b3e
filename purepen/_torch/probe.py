"""Find out whether a critic's samples interact."""

import torch
from torch import Tensor

from purepen._calling import each
from purepen._pieces import take
from purepen._plan import Job
from purepen._torch import arrays as xp
from purepen._torch import rng
from purepen._torch.critics import FuncCritic
from purepen._torch.sandbox import Sandbox


def samples_interact(sandbox: Sandbox, job: Job, at_most: int | None) -> bool:
    """Spoil the first sample and watch the others' scores, on `at_most` samples if the critic takes so few.

    NaN finds any dependence, detached statistics included. A critic that rejects NaN gets a finite change.
    """
    samples = job.plan.visits[0].samples
    if samples < 2 or job.sites[0].x[0].is_meta:
        return False
    attempts = [
        (count, nan)
        for count in dict.fromkeys((min(max(at_most or samples, 2), samples), samples))
        for nan in (True, False)
    ]
    for count, nan in attempts[:-1]:
        try:
            return _interact(sandbox, job, count, nan)
        except (RuntimeError, ValueError, AssertionError, IndexError):
            continue
    return _interact(sandbox, job, *attempts[-1])


def _interact(sandbox: Sandbox, job: Job, count: int, nan: bool) -> bool:
    site = take(xp, job.sites[0], job.plan.visits[0].samples, 0, count)

    def others(x: list[Tensor], arrays: list[Tensor]) -> Tensor:
        with torch.no_grad(), rng.forked(x[0].device), sandbox.undo:
            scores = FuncCritic(sandbox, job.callers[0], "batch", {}).scores(x, arrays)
        return torch.cat([array.reshape(count, -1)[1:] for array in each(scores)], 1)

    def spoiled(array: Tensor) -> Tensor:
        if not array.is_floating_point():
            return array
        first, rest = array.tensor_split([array.shape[0] // count])
        return torch.cat([first * torch.nan if nan else rest[: len(first)].flip(-1) / 2, rest])

    after = others(*xp.tree_map(spoiled, (site.x, site.arrays)))
    if nan and not _any(after.isnan()):
        return False
    before = others(site.x, site.arrays)
    return _any(after.isnan() & ~before.isnan() if nan else ~after.isclose(before, equal_nan=True))


def _any(flags: Tensor) -> bool:
    return bool(torch.func.debug_unwrap(flags).any())
