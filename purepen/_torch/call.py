"""What the engines share during one call outside `torch.func`."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from purepen._calling import Caller
from purepen._pieces import Outcome, Piece
from purepen._plan import Job, Plan
from purepen._request import Request
from purepen._torch.attach import Pull
from purepen._torch.isolation import Buffers
from purepen._torch.sandbox import Sandbox
from purepen._torch.sources import Sources

C = TypeVar("C")


class Call(NamedTuple):
    """`job.shared` holds stand-ins; each piece gets its own for its data."""

    request: Request
    job: Job
    sandbox: Sandbox
    sources: Sources

    @property
    def device(self) -> torch.device:
        return self.job.sites[0].x[0].device


class Solution(NamedTuple):
    """`pull` gives a gradient, or None, for each of the call's sources."""

    outcome: Outcome
    pull: Pull
    buffers: dict[str, Tensor]


Engine = Callable[[Call, Piece, bool], Solution]
"""Solves one piece. The flag says whether its gradient will be pulled."""


def critics_for(
    plan: Plan, callers: list[Caller], make: Callable[[Caller, Buffers], C]
) -> tuple[list[C], Buffers]:
    """A critic for each visit, and the buffers that real and then fake will leave.

    Any other point starts from the modules' own buffers, as it would in a call of its own.
    """
    chained: Buffers = {}
    pairs = zip(plan.visits, callers, strict=True)
    return [
        make(caller, chained if visit.place in ("real", "fake") else {}) for visit, caller in pairs
    ], chained
