"""Embeddings that write to their weight or give it a sparse gradient, and bags of embeddings."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.arrays import Argument, widen
from purepen._torch.compat.private import in_transform, is_tracing
from purepen._torch.rules.common import builtin, with_derivatives_of
from purepen._torch.rules.rewrites.norms import shrinkage
from purepen._torch.rules.rewrites.segments import segment_of_each_row
from purepen._torch.rules.rule import Rule

_MODES = ("sum", "mean", "max")


def _can_look_up(indices: Tensor, weight: Tensor, padding_idx: int | None) -> bool:
    return (
        weight.ndim == 2
        and weight.is_floating_point()
        and indices.dtype in (torch.int32, torch.int64)
        and not indices.is_nested
        and (padding_idx is None or -len(weight) <= padding_idx < len(weight))
    )


def _look_up(
    indices: Tensor,
    weight: Tensor,
    padding_idx: int | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> Tensor:
    # A sparse gradient cannot be differentiated, batched or compiled.
    sparse = sparse and weight.is_leaf and not in_transform() and not is_tracing()
    rows = F.embedding(indices, weight, padding_idx, sparse=sparse)
    if max_norm is None and not scale_grad_by_freq:
        return rows
    value = rows.detach()
    if max_norm is not None:
        # Torch shortens the weight's own rows and then looks them up, so the gradient is not scaled.
        length = torch.linalg.vector_norm(widen(value), norm_type, -1, keepdim=True)
        value = (value * shrinkage(length, max_norm)).to(rows.dtype)
    if scale_grad_by_freq:
        flat = indices.flatten().long()
        counts = flat.new_zeros(len(weight)).scatter_add(0, flat, torch.ones_like(flat))
        rows = rows / counts[indices].unsqueeze(-1)
    return with_derivatives_of(rows, value)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Leaves the weight as it is. The native second derivative also forgets `scale_grad_by_freq`."""
    if (max_norm is None and not scale_grad_by_freq and not sparse) or not _can_look_up(
        input, weight, padding_idx
    ):
        return NotImplemented
    return _look_up(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)


def _torch_embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    padding = None if padding_idx < 0 else padding_idx
    return embedding(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)


def _first_largest(rows: Tensor, bag: Tensor, bags: int) -> Tensor:
    """Each bag's maximum, taken from the first row that attains it, and zero for an empty bag."""
    count, width = rows.shape
    values = rows.detach()
    largest = values.new_full((bags, width), -math.inf).scatter_reduce(0, bag, values, "amax")
    positions = torch.arange(count, device=rows.device).unsqueeze(1)
    candidates = torch.where(values < largest.gather(0, bag), count, positions)
    first = candidates.new_full((bags, width), count).scatter_reduce(0, bag, candidates, "amin")
    return F.pad(rows, (0, 0, 0, 1)).gather(0, first)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The native op has no second derivative."""
    scales = per_sample_weights
    if (
        not _can_look_up(input, weight, padding_idx)
        or mode not in _MODES
        or (mode == "max" and (scale_grad_by_freq or sparse))
        or (scales is not None and (mode, scales.shape, scales.dtype) != ("sum", input.shape, weight.dtype))
    ):
        return NotImplemented
    if input.ndim == 2 and offsets is None and input.shape[1] > 0:
        bounds = torch.arange(input.shape[0] + 1, device=input.device) * input.shape[1]
    elif input.ndim == 1 and offsets is not None and offsets.ndim == 1 and offsets.shape[0] > 0:
        bounds = offsets if include_last_offset else F.pad(offsets, (0, 1), value=input.shape[0])
    else:
        return NotImplemented

    indices = input.flatten()
    rows = widen(_look_up(indices, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse))
    if scales is not None:
        rows = rows * scales.reshape(-1, 1)
    # Padding goes to one more bag, which is dropped.
    spare = bounds.shape[0] - 1
    bag = segment_of_each_row(bounds, indices.shape[0])
    if padding_idx is not None:
        bag = torch.where(indices == padding_idx % len(weight), spare, bag)
    bag_of_entry = bag.unsqueeze(1).expand_as(rows)
    if mode == "max":
        result = _first_largest(rows, bag_of_entry, spare + 1)
    else:
        result = rows.new_zeros(spare + 1, rows.shape[1]).scatter_add(0, bag_of_entry, rows)
    if mode == "mean":
        counts = bag.new_zeros(spare + 1).scatter_add(0, bag, torch.ones_like(bag))
        result = result / counts.clamp_min(1).unsqueeze(1)
    return result[:spare].to(weight.dtype)


def _torch_embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    """This spelling also returns the kernel's integer bookkeeping, which only the kernel can supply."""
    rest = (sparse, per_sample_weights, include_last_offset, padding_idx)
    _, *bookkeeping = torch.embedding_bag(weight, indices, offsets, scale_grad_by_freq, mode, *rest)
    result = embedding_bag(indices, weight, offsets, None, 2, scale_grad_by_freq, _MODES[mode], *rest)
    return NotImplemented if result is NotImplemented else (result, *bookkeeping)


def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """A sparse gradient cannot be differentiated or batched."""
    return input.gather(dim, index) if sparse_grad else NotImplemented


def _first_order_bag(*args: Argument, **kwargs: Argument) -> Tensor:
    plain = kwargs["max_norm"] is None and not kwargs["sparse"] and not kwargs["scale_grad_by_freq"]
    return NotImplemented if plain else embedding_bag(*args, **kwargs)


RULES = [
    Rule([F.embedding], embedding, "missing", order=1),
    Rule([torch.embedding], builtin(_torch_embedding), "missing", order=1),
    Rule([F.embedding_bag], _first_order_bag, "missing", order=1),
    Rule([F.embedding_bag], embedding_bag, "missing"),
    Rule([torch.embedding_bag], builtin(_torch_embedding_bag), "missing", order=1),
    Rule([torch.gather, Tensor.gather], builtin(gather), "missing", order=1),
]
