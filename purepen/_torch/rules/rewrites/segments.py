"""Reductions over runs of rows, `segment_reduce` and `embedding_bag`, which have no second derivative.

The second derivative of a plain embedding silently forgets `scale_grad_by_freq`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.arrays import widen
from purepen._torch.compat.private import Node
from purepen._torch.rules.common import with_derivatives_of
from purepen._torch.rules.rewrites.general import rewrite, saved
from purepen._torch.rules.rule import Gradients, Rule, rewritten

BAG_MODES = ("sum", "mean", "max")

# Each reduction's name in scatter_reduce, and its value on no rows.
_REDUCTIONS = {
    **dict.fromkeys(["sum", "mean"], ("sum", 0.0)),
    **dict.fromkeys(["max", "amax"], ("amax", -math.inf)),
    **dict.fromkeys(["min", "amin"], ("amin", math.inf)),
    "prod": ("prod", 1.0),
}


def _segment_of_each_row(bounds: Tensor, rows: int) -> Tensor:
    """Each row's segment, given `n + 1` bounds on the last axis; or `n` for a row in none."""
    positions = torch.arange(rows, device=bounds.device) + torch.zeros_like(bounds[..., :1])
    passed = torch.searchsorted(bounds.contiguous(), positions, right=True)
    return (passed - 1) % bounds.shape[-1]


def segment_reduce(
    data: Tensor, reduce: str, lengths: Tensor | None, offsets: Tensor | None, initial: float | None
) -> Tensor:
    """The reduction of each segment, along the last axis of `offsets`, or else of `lengths`."""
    if offsets is None:
        assert lengths is not None
        offsets = F.pad(lengths.cumsum(-1), (1, 0))
    axis, (name, identity) = offsets.ndim - 1, _REDUCTIONS[reduce]
    trailing = (..., *[None] * (data.ndim - offsets.ndim))
    segment = _segment_of_each_row(offsets, data.shape[axis])[trailing].expand_as(data)
    shape = (*offsets.shape, *data.shape[axis + 1 :])
    start = data.new_full(shape, identity if initial is None else initial)
    if reduce == "prod":  # by masking, since scatter_reduce's product has no second derivative at two zeros
        each = torch.arange(shape[axis], device=data.device).reshape(-1, *[1] * (data.ndim - axis))
        result = start * torch.where(segment.unsqueeze(axis) == each, data.unsqueeze(axis), 1).prod(axis + 1)
    else:
        result = start.scatter_reduce(axis, segment, data, name)
    result = result.narrow(axis, 0, shape[axis] - 1)
    if reduce != "mean":
        return result
    counts = offsets.diff()[trailing]
    mean = result / counts.clamp_min(1)
    return mean.masked_fill(counts == 0, math.nan) if initial is None else mean


def pooled(rows: Tensor, is_padding: Tensor, bounds: Tensor, mode: str, scales: Tensor | None) -> Tensor:
    """The bags of `rows` between `bounds`. An empty bag is zero, and a maximum is its first row's."""
    rows = widen(rows) if scales is None else widen(rows) * scales.reshape(-1, 1)
    count, spare = rows.shape[0], bounds.shape[0] - 1
    # Padding goes to one more bag, which is dropped.
    bag = torch.where(is_padding, spare, _segment_of_each_row(bounds, count))
    bags, shape = bag.unsqueeze(1).expand_as(rows), (spare + 1, rows.shape[1])
    if mode == "max":
        largest = rows.new_full(shape, -math.inf).scatter_reduce(0, bags, rows.detach(), "amax")
        positions = torch.arange(count, device=rows.device).unsqueeze(1)
        candidates = torch.where(rows < largest.gather(0, bags), count, positions)
        first = candidates.new_full(shape, count).scatter_reduce(0, bags, candidates, "amin")
        return F.pad(rows, (0, 0, 0, 1)).gather(0, first[:spare])
    result = rows.new_zeros(shape).scatter_add(0, bags, rows)
    if mode == "mean":
        counts = bag.new_zeros(spare + 1).scatter_add(0, bag, torch.ones_like(bag))
        result = result / counts.clamp_min(1).unsqueeze(1)
    return result[:spare]


def _any_weight(node: Node, g: Tensor | None) -> Tensor:
    """A stand-in for a weight that was not saved, since no result depends on it."""
    assert g is not None
    return g.new_zeros(()).expand(node._saved_weight_sym_argsize_0, g.shape[-1])


def _rows(node: Node, weight: Tensor) -> Tensor:
    indices = node._saved_indices
    rows = torch.embedding(weight, indices, saved(node, "padding_idx"), False, node._saved_sparse)
    if not node._saved_scale_grad_by_freq:
        return rows
    flat = indices.flatten().long()
    counts = flat.new_zeros(weight.shape[0]).scatter_add(0, flat, torch.ones_like(flat))
    return with_derivatives_of(rows / counts[indices].unsqueeze(-1), rows)


def _embedding(node: Node, given: Gradients, results: Gradients) -> Gradients:
    return rewritten(lambda weight: _rows(node, weight), [_any_weight(node, given[0])], given, results)


def _embedding_bag(node: Node, given: Gradients, results: Gradients) -> Gradients:
    g, indices, mode = given[0], node._saved_indices, BAG_MODES[node._saved_mode]
    assert g is not None
    count = g.shape[0]

    def bags(weight: Tensor, scales: Tensor | None) -> Tensor:
        if mode == "max":  # the kernel has noted each bag's size, and the row of each maximum
            sizes, winners = node._saved_result2[:count, None], node._saved_result3[:count]
            return weight.gather(0, winners.long().clamp_min(0)) * (sizes > 0)
        bounds = F.pad(node._saved_offsets, (0, 1), value=indices.shape[0])[: count + 1]
        return pooled(_rows(node, weight), indices == saved(node, "padding_idx"), bounds, mode, scales)

    weight = _any_weight(node, g) if node._saved_weight is None else node._saved_weight
    return rewritten(bags, [weight, node._saved_per_sample_weights], given, results)


RULES = {
    "SegmentReduceBackward0": rewrite(segment_reduce, "missing", "data reduce lengths offsets initial"),
    "EmbeddingBackward0": Rule(_embedding, "missing", applies=lambda node: node._saved_scale_grad_by_freq),
    "EmbeddingBagBackward0": Rule(_embedding_bag, "missing"),
}
