"""Ops that rearrange or locate pixels, which `vmap` would run one sample at a time, with a warning."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.arrays import widen
from purepen._torch.rules.common import autocast_to_float32, batched, builtin
from purepen._torch.rules.rule import Rule


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    rank = len(size) - 2
    if (
        not batched(theta)
        or not theta.is_floating_point()
        or rank not in (2, 3)
        or theta.shape != (size[0], rank, rank + 1)
        or min(size) <= 0
    ):
        return NotImplemented

    def centres(count: int) -> Tensor:
        edge = (count - 1) / count if not align_corners or count == 1 else 1
        return torch.linspace(-edge, edge, count, dtype=theta.dtype, device=theta.device)

    coordinates = torch.meshgrid([centres(count) for count in size[2:]], indexing="ij")
    points = torch.stack([*reversed(coordinates), torch.ones_like(coordinates[0])], -1)
    return (points.flatten(0, -2) @ theta.mT).unflatten(1, tuple(size[2:]))


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Mode `"nearest-exact"`: the native op resizes each axis's positions, and those are looked up."""
    rank = input.ndim - 2
    if (
        mode != "nearest-exact"
        or not batched(input)
        or not input.is_floating_point()
        or rank not in (1, 2, 3)
    ):
        return NotImplemented
    sizes = size if isinstance(size, Sequence) else (size,) * rank
    factors = scale_factor if isinstance(scale_factor, Sequence) else (scale_factor,) * rank
    if not len(sizes) == len(factors) == rank:
        return NotImplemented
    for axis, count, factor in zip(range(2, input.ndim), sizes, factors, strict=True):
        positions = torch.arange(input.shape[axis], dtype=widen(input).dtype, device=input.device)
        sources = F.interpolate(
            positions.view(1, 1, -1), count, factor, mode, align_corners, recompute_scale_factor, antialias
        )
        input = input.index_select(axis, sources.flatten().long())
    return input


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Sliding windows, as a copy where the native op gives a view."""
    if not batched(input) or not input.is_floating_point() or not -input.ndim <= dimension < input.ndim:
        return NotImplemented
    axis = dimension % input.ndim
    if not 0 < size <= input.shape[axis] or step <= 0:
        return NotImplemented
    windows = torch.arange(input.shape[axis], device=input.device).unfold(0, size, step)
    return input.index_select(axis, windows.flatten()).unflatten(axis, windows.shape).movedim(axis + 1, -1)


def max_unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    if not batched(input, indices) or input.shape != indices.shape or input.ndim - rank not in (1, 2):
        return NotImplemented
    if output_size is None:
        settings = (kernel_size, kernel_size if stride is None else stride, padding)
        per_axis = ((value,) * rank if isinstance(value, int) else value for value in settings)
        output_size = [
            (n - 1) * s + k - 2 * p for n, k, s, p in zip(input.shape[-rank:], *per_axis, strict=True)
        ]
    input = autocast_to_float32(input) if input.is_cpu else input
    shape = tuple(output_size[-rank:])
    blank = input.new_zeros(*input.shape[:-rank], math.prod(shape))
    return blank.scatter(-1, indices.flatten(-rank), input.flatten(-rank)).unflatten(-1, shape)


def native_channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """This spelling has no derivative at all."""
    return torch.channel_shuffle(input, groups)


RULES = [
    Rule([F.affine_grid], affine_grid, "vmap"),
    Rule([F.interpolate], interpolate, "vmap"),
    Rule([Tensor.unfold], builtin(unfold), "vmap"),
    Rule([F.max_unpool1d], partial(max_unpool, 1), "vmap"),
    Rule([F.max_unpool2d], partial(max_unpool, 2), "vmap"),
    Rule([F.max_unpool3d], partial(max_unpool, 3), "vmap"),
    Rule([torch.native_channel_shuffle], builtin(native_channel_shuffle), "missing", order=1),
]
