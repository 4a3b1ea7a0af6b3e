"""Connectionist temporal classification (Graves et al., 2006), whose kernel has no second derivative."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.arrays import HALF
from purepen._torch.rules.common import autocast_to_float32, reduced, with_derivatives_of
from purepen._torch.rules.rule import Rule

# Stands for log(0): it absorbs any log-probability added to it, yet keeps derivatives finite.
_NEVER = -1e30


def _log_likelihood(log_probs: Tensor, labels: Tensor, steps: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """The forward recursion over each sample's labels, with a blank before, between and after them."""
    states = F.pad(torch.stack([torch.full_like(labels, blank), labels], -1).flatten(1), (0, 1), value=blank)
    count = states.shape[1]
    may_skip = states != F.pad(states, (2, 0), value=blank)[:, :count]
    emissions = log_probs.gather(2, states.expand(len(log_probs), -1, -1)).clamp_min(_NEVER)
    alpha = F.pad(log_probs.new_zeros(len(states), 1), (0, count - 1), value=_NEVER)
    for step, emission in enumerate(emissions.unbind()):
        earlier = F.pad(alpha, (2, 0), value=_NEVER)
        routes = torch.stack([alpha, earlier[:, 1:-1], torch.where(may_skip, earlier[:, :-2], _NEVER)])
        alpha = torch.where((step < steps).unsqueeze(1), routes.logsumexp(0) + emission, alpha)
    endings = torch.stack([2 * lengths, 2 * lengths + 1], 1)
    return F.pad(alpha, (1, 0), value=_NEVER).gather(1, endings).logsumexp(1)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    log_probs = autocast_to_float32(log_probs)
    shape = log_probs.shape[1:-1]
    steps, lengths = (
        torch.as_tensor(n, device=log_probs.device).reshape(-1).long()
        for n in (input_lengths, target_lengths)
    )
    if (
        log_probs.ndim not in (2, 3)
        or log_probs.dtype in HALF
        or targets.ndim not in (1, 2)
        or not len(steps) == len(lengths) == shape.numel()
        or not 0 <= blank < log_probs.shape[-1]
        or reduction not in ("none", "mean", "sum")
    ):
        return NotImplemented
    log_probs = log_probs.reshape(len(log_probs), len(steps), -1)
    labels = targets.to(log_probs.device, torch.int64)
    # More labels than steps cannot be aligned, so no more than that are ever needed.
    positions = torch.arange(min(labels.shape[-1], len(log_probs)), device=labels.device)
    if labels.ndim == 1:
        starts = lengths.cumsum(0) - lengths
        labels = labels[(starts.unsqueeze(1) + positions).clamp_max(len(labels) - 1)]
    labels = torch.where(positions < lengths.unsqueeze(1), labels[:, : len(positions)], blank)

    losses = -_log_likelihood(log_probs, labels, steps, lengths.clamp_max(len(positions)), blank)
    impossible = (losses > -_NEVER / 2) | (lengths > len(positions))
    # The native gradient has exp(log_probs) added, which a log_softmax before it cancels.
    live = torch.arange(len(log_probs), device=steps.device).unsqueeze(1) < steps
    losses = with_derivatives_of(losses + (log_probs.exp().sum(2) * live).sum(0), losses)
    losses = torch.where(impossible, 0 if zero_infinity else math.inf, losses)
    if reduction == "mean":
        losses = losses / lengths.clamp_min(1)
    return reduced(losses.reshape(shape), reduction)


def _torch_ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = 0,
    zero_infinity: bool = False,
) -> Tensor:
    """Called from Python, this spelling does not reduce by default."""
    name = {0: "none", 1: "mean", 2: "sum"}.get(reduction, "")
    return ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, name, zero_infinity)


RULES = [Rule([F.ctc_loss], ctc_loss, "missing"), Rule([torch.ctc_loss], _torch_ctc_loss, "missing")]
