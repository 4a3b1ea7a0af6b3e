"""Losses whose kernels have no second derivative, or one that overflows: the margin losses, and CTC."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._core.errors import UnsupportedCritic
from purepen._torch.compat.private import Node
from purepen._torch.rules.common import with_derivatives_of
from purepen._torch.rules.rewrites.general import rewrite
from purepen._torch.rules.rule import Gradients, Rule

# In the order of the numbers by which torch's kernels know them.
REDUCTIONS = ("none", "mean", "sum")

# Stands for log(0): it absorbs any log-probability added to it, yet keeps derivatives finite.
_NEVER = -1e30


def reduced(losses: Tensor, reduction: int) -> Tensor:
    name = REDUCTIONS[reduction]
    return losses if name == "none" else losses.mean() if name == "mean" else losses.sum()


def multi_margin(
    x: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    scores, label = torch.atleast_2d(x), target.reshape(-1, 1)
    wrong = torch.arange(scores.shape[1], device=scores.device) != label
    losses = ((margin - scores.gather(1, label) + scores).relu() ** p * wrong).mean(1)
    if weight is not None:
        losses = losses * weight.gather(0, label.squeeze(1))
    return reduced(losses.reshape(x.shape[:-1]), reduction)


def multilabel_margin(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    # A sample's labels end at its first negative entry.
    listed = (target < 0).cumsum(-1) == 0
    labels = target * listed
    wrong = torch.zeros_like(labels).scatter_add(-1, labels, listed.long()) == 0
    hinges = (1 - x.gather(-1, labels).unsqueeze(-1) + x.unsqueeze(-2)).relu()
    losses = (hinges * (listed.unsqueeze(-1) & wrong.unsqueeze(-2))).sum((-2, -1)) / x.shape[-1]
    return reduced(losses, reduction)


def soft_margin(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return reduced(-F.logsigmoid(x * target.to(x.dtype)), reduction)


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


def ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    """Each sample's loss in connectionist temporal classification (Graves et al., 2006)."""
    steps, lengths, labels = (
        torch.as_tensor(n, device=log_probs.device).long() for n in (input_lengths, target_lengths, targets)
    )
    steps, lengths = steps.reshape(-1), lengths.reshape(-1)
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
    return torch.where(impossible, 0 if zero_infinity else math.inf, losses)


def _refuse_fused_ctc(node: Node, given: Gradients, results: Gradients) -> Gradients:
    raise UnsupportedCritic(
        "cuDNN's and MIOpen's ctc_loss keep only their gradient, so its derivative would silently be zero. "
        "Pass int64 targets, as in F.ctc_loss(log_probs, targets.long(), ...), or on ROCm call it inside "
        "torch.backends.cudnn.flags(enabled=False). torch then takes its own kernel."
    )


_CTC = rewrite(ctc, "missing", "log_probs targets input_lengths target_lengths blank zero_infinity")
_FUSED_CTC = [f"{library}CtcLossBackward{overload}" for library in ("Cudnn", "Miopen") for overload in "01"]
RULES = {
    "MultiMarginLossBackward0": rewrite(multi_margin, "missing", "self target p margin weight reduction"),
    "MultilabelMarginLossBackward0": rewrite(multilabel_margin, "missing", "self target reduction"),
    "SoftMarginLossBackward0": rewrite(soft_margin, "nan", "self target reduction"),
    **dict.fromkeys(["CtcLossBackward0", "CtcLossBackward1"], _CTC),
    **dict.fromkeys(_FUSED_CTC, Rule(_refuse_fused_ctc, "missing")),
}
