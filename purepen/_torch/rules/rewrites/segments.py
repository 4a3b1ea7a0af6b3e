"""Reductions over runs of consecutive rows: `segment_reduce` has no second derivative."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.rules.common import builtin
from purepen._torch.rules.rule import Rule

# Each reduction's name in scatter_reduce, and its value on no rows.
_REDUCTIONS = {
    "sum": ("sum", 0.0),
    "mean": ("sum", 0.0),
    "prod": ("prod", 1.0),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


def segment_of_each_row(bounds: Tensor, rows: int) -> Tensor:
    """For `n + 1` bounds on the last axis, each row's segment, or `n` for a row in none."""
    positions = torch.arange(rows, device=bounds.device) + torch.zeros_like(bounds[..., :1])
    passed = torch.searchsorted(bounds.contiguous(), positions, right=True)
    return (passed - 1) % bounds.shape[-1]


def _products(data: Tensor, segment: Tensor, axis: int, count: int) -> Tensor:
    """By masking, since `scatter_reduce`'s product has no second derivative at two zeros."""
    each = torch.arange(count, device=data.device).reshape(-1, *[1] * (data.ndim - axis))
    return torch.where(segment.unsqueeze(axis) == each, data.unsqueeze(axis), 1).prod(axis + 1)


def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Tensor:
    reduce = {"amax": "max", "amin": "min"}.get(reduce, reduce)
    if offsets is None and lengths is not None:
        offsets = F.pad(lengths.cumsum(-1), (1, 0))
    if offsets is None or indices is not None or reduce not in _REDUCTIONS or not data.is_floating_point():
        return NotImplemented
    axis += data.ndim if axis < 0 else 0
    if axis != offsets.ndim - 1 or axis >= data.ndim:
        return NotImplemented
    name, identity = _REDUCTIONS[reduce]
    trailing = (..., *[None] * (data.ndim - offsets.ndim))
    segment = segment_of_each_row(offsets, data.shape[axis])[trailing].expand_as(data)
    shape = (*offsets.shape, *data.shape[axis + 1 :])
    start = data.new_full(shape, identity if initial is None else initial)
    result = (
        start * _products(data, segment, axis, shape[axis])
        if reduce == "prod"
        else start.scatter_reduce(axis, segment, data, name)
    )
    result = result.narrow(axis, 0, shape[axis] - 1)
    if reduce != "mean":
        return result
    counts = offsets.diff()[trailing]
    mean = result / counts.clamp_min(1)
    return mean.masked_fill(counts == 0, math.nan) if initial is None else mean


RULES = [Rule([torch.segment_reduce], builtin(segment_reduce), "missing")]
