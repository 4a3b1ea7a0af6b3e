"""Time and memory against the hand-written penalty, for `purepen check` and the benchmark."""

import contextlib
import gc
import os
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from purepen import Kind
from purepen._cli.timing import Step, in_rounds

WGAN_GP = Kind()


def textbook_penalty(
    critic: Callable[[Tensor], Tensor],
    real: Tensor,
    fake: Tensor,
    alpha: Tensor,
    kind: Kind = WGAN_GP,
    *,
    attends: bool = True,
) -> Tensor:
    """The lines that projects paste. If the critic `attends`, by the twice differentiable kernel."""
    alpha = alpha.view(-1, *[1] * (real.ndim - 1))
    if kind.points == "between":
        points = [alpha * real + (1 - alpha) * fake]
    elif kind.points == "near-real":
        points = [real + alpha * kind.noise_scale * real.std() * torch.rand_like(real)]
    else:
        points = {"real": [real], "fake": [fake], "both": [real, fake]}[kind.points]
    first, *rest = (_textbook_term(critic, x.detach(), kind, attends) for x in points)
    return sum(rest, first)


def _textbook_term(critic: Callable[[Tensor], Tensor], x: Tensor, kind: Kind, attends: bool) -> Tensor:
    if kind.term == "difference":
        change = critic(x + kind.noise_scale * torch.randn_like(x)) - critic(x)
        return (change.reshape(len(x), -1).sum(1) / kind.noise_scale).square().mean()
    with sdpa_kernel(SDPBackend.MATH) if attends else contextlib.nullcontext():
        scores = critic(x.requires_grad_())
    (gradient,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
    excess = gradient.reshape(len(x), -1).norm(dim=1) - kind.target
    terms = (excess.relu() if kind.term == "one-sided" else excess) ** kind.power
    return terms.max() if kind.term == "max" else terms.mean()


def interleaved(
    steps: dict[str, Step], *, device: torch.device | str, seconds: float, least_rounds: int
) -> dict[str, list[float]]:
    """`timing.in_rounds`, for steps on a torch device."""
    return in_rounds(steps, wait=lambda: synchronise(device), seconds=seconds, least_rounds=least_rounds)


def synchronise(device: torch.device | str) -> None:
    if torch.device(device).type != "cpu":
        torch.accelerator.synchronize(device)


def peak_bytes(step: Step, device: torch.device | str) -> int:
    """The most that torch's allocator holds during `step`, beyond what it held before."""
    gc.collect()
    if torch.device(device).type != "cpu":
        allocator = torch.get_device_module(torch.device(device))
        before = allocator.memory_allocated(device)
        allocator.reset_peak_memory_stats(device)
        step()
        return allocator.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces itself otherwise
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
