"""Margin losses: the multi-class ones have no second derivative, and the soft one's overflows."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.rules.common import autocast_to_float32, reduced
from purepen._torch.rules.rule import Rule


def _reduction(size_average: bool | None, reduce: bool | None, reduction: str) -> str | None:
    """The reduction meant, where the deprecated flags override the name; `None` if it is unknown."""
    if size_average is None and reduce is None:
        return reduction if reduction in ("none", "mean", "sum") else None
    return "none" if reduce is False else "sum" if size_average is False else "mean"


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    how = _reduction(size_average, reduce, reduction)
    if (
        how is None
        or p not in (1, 2)
        or input.ndim not in (1, 2)
        or target.ndim > 1
        or target.numel() != math.prod(input.shape[:-1])
        or target.dtype != torch.int64
        or (weight is not None and weight.shape != input.shape[-1:])
    ):
        return NotImplemented
    scores = torch.atleast_2d(autocast_to_float32(input))
    label = target.reshape(-1, 1)
    wrong = torch.arange(scores.shape[1], device=scores.device) != label
    losses = ((margin - scores.gather(1, label) + scores).relu() ** p * wrong).mean(1)
    if weight is not None:
        losses = losses * weight.gather(0, label.squeeze(1))
    return reduced(losses.reshape(input.shape[:-1]), how)


def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    how = _reduction(size_average, reduce, reduction)
    if how is None or input.ndim not in (1, 2) or target.shape != input.shape or target.dtype != torch.int64:
        return NotImplemented
    scores = autocast_to_float32(input)
    # A sample's labels end at its first negative entry.
    listed = (target < 0).cumsum(-1) == 0
    labels = target * listed
    wrong = torch.zeros_like(labels).scatter_add(-1, labels, listed.long()) == 0
    hinges = (1 - scores.gather(-1, labels).unsqueeze(-1) + scores.unsqueeze(-2)).relu()
    losses = (hinges * (listed.unsqueeze(-1) & wrong.unsqueeze(-2))).sum((-2, -1)) / scores.shape[-1]
    return reduced(losses, how)


def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    how = _reduction(size_average, reduce, reduction)
    if how is None or target.shape != input.shape or not input.is_floating_point():
        return NotImplemented
    scores = autocast_to_float32(input)
    return reduced(-F.logsigmoid(scores * target.to(scores.dtype)), how)


RULES = [
    Rule([F.multi_margin_loss], multi_margin_loss, "missing"),
    Rule([F.multilabel_margin_loss], multilabel_margin_loss, "missing"),
    Rule([F.soft_margin_loss], soft_margin_loss, "nan"),
]
