"""The strongest alternative to purepen: the hand-written step under `torch.compile`."""

import contextlib
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from bench.harness import AGREEMENT, GradientStep, Settings, Workload, distance
from bench.jobs import Job
from purepen._core.options import Compile

OVER_PEER = "compiled over torch.compile"


def compiled_by_torch(
    job: Job, work: Workload, truth: Sequence[Tensor], bound: float = AGREEMENT
) -> GradientStep | str:
    """The compiled step, or what to print in its place if neither way to compile it gives `truth`.

    torch compiles a double backward if it is written with `torch.func`, or if Dynamo is told to trace
    `autograd.grad`. This empties Dynamo's caches, so call it before a row compiles anything else.
    """
    verdict, refusals, mode = "refused", [], "reduce-overhead" if work.real.is_cuda else None
    for grad in (None, torch.autograd.grad):
        torch.compiler.reset()  # or the rows together would reach the limit on recompiling
        formula = torch.compile(job.formula, fullgraph=True, dynamic=False, mode=mode)
        step = job._replace(formula=formula).by_hand(work, grad)
        try:
            with torch._dynamo.config.patch(trace_autograd_ops=True) if grad else contextlib.nullcontext():
                error = distance(step()[1:], truth[1:])
        except Exception as refusal:
            refusals.append(f"{refusal!r:.200}")
            continue
        if error <= bound:
            return step
        verdict = f"wrong by {error:.0e}"
    print(*refusals, sep="\n", file=sys.stderr)
    return verdict


def like_the_peer(work: Workload) -> Compile:
    """On a GPU both replay a CUDA graph."""
    return "reduce-overhead" if work.real.is_cuda else True


def against_the_peer(settings: Settings, ours: GradientStep, peer: GradientStep | str) -> object:
    """Our speed, from rounds of these two alone."""
    return settings.speeds({"peer": peer, "ours": ours})["ours"] if callable(peer) else ""
