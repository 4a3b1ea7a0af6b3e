"""`grid_sample` by indexing. Its kernels have no second derivative in torch 2.11 and before."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.arrays import autocasts, widen
from purepen._torch.rules.rule import Reason, Rule

MODES = ("bilinear", "nearest", "bicubic")
PADDINGS = ("zeros", "border", "reflection")


def _padded(position: Tensor, size: int, padding: str, align_corners: bool) -> Tensor:
    """Where a position outside the image reads. As in the kernel, the slope on the very edge is zero."""
    if padding == "zeros":
        return position
    if padding == "reflection" and size > 1:
        edge, span = (0.0, size - 1) if align_corners else (-0.5, size)
        folded = (position - edge).remainder(2 * span)
        position = edge + torch.where(folded < span, folded, 2 * span - folded)
    return torch.where((position > 0) & (position < size - 1), position, position.detach().clamp(0, size - 1))


def _cubic(t: Tensor) -> list[Tensor]:
    """The weights of the four pixels around a point at `t`, for Keys' kernel with a = -0.75."""
    s = 1 - t
    return [
        -0.75 * t * s * s,
        1 + t * t * (1.25 * t - 2.25),
        1 + s * s * (1.25 * s - 2.25),
        -0.75 * s * t * t,
    ]


def _taps(
    grid: Tensor, size: int, mode: str, padding: str, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, each pixel that the points read, and its weight."""
    position = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    if mode != "bicubic":
        position = _padded(position, size, padding, align_corners)
    left = position.detach().floor()
    t = position - left
    if mode == "nearest":
        pixels, weights = [position.detach().round()], [1 + 0 * t]
    elif mode == "bilinear":
        pixels, weights = [left, left + 1], [1 - t, t]
    else:
        pixels = [_padded(left + step, size, padding, align_corners) for step in range(-1, 3)]
        weights = _cubic(t)
    return [
        (pixel.long().clamp(0, size - 1), weight * ((pixel >= 0) & (pixel < size)))
        for pixel, weight in zip(pixels, weights, strict=True)
    ]


def by_indexing(input: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    sizes, points = input.shape[2:], widen(grid).flatten(1, -2).unsqueeze(1)
    axes = [
        _taps(points[..., -1 - axis], size, mode, padding, align_corners) for axis, size in enumerate(sizes)
    ]
    corners = axes[0]
    for size, taps in zip(sizes[1:], axes[1:], strict=True):
        corners = [(at * size + pixel, share * weight) for at, share in corners for pixel, weight in taps]
    flat = widen(input).flatten(2)
    first, *rest = (flat.gather(2, at.expand(-1, flat.shape[1], -1)) * share for at, share in corners)
    return sum(rest, first).unflatten(2, grid.shape[1:-1]).to(input.dtype)


def spellings(sample: Callable[[Tensor, Tensor, str, str, bool], Tensor], reason: Reason) -> list[Rule]:
    """A table that hands every valid call of the op to `sample`."""

    def grid_sample(
        input: Tensor,
        grid: Tensor,
        mode: str = "bilinear",
        padding_mode: str = "zeros",
        align_corners: bool | None = None,
    ) -> Tensor:
        if autocasts(input) and (input.is_cpu or input.dtype != grid.dtype):
            input, grid = widen(input), widen(grid)
        rank = input.ndim - 2
        if (
            not (input.is_floating_point() and input.numel() and grid.numel())
            or (input.dtype, input.device, input.ndim) != (grid.dtype, grid.device, grid.ndim)
            or rank not in (2, 3)
            or (grid.shape[0], grid.shape[-1]) != (input.shape[0], rank)
            or mode not in MODES[: 5 - rank]
            or padding_mode not in PADDINGS
        ):
            return NotImplemented
        return sample(input, grid, mode, padding_mode, bool(align_corners))

    def grid_sampler(
        input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
    ) -> Tensor:
        return grid_sample(input, grid, MODES[interpolation_mode], PADDINGS[padding_mode], align_corners)

    numbered = (torch.grid_sampler, torch.grid_sampler_2d, torch.grid_sampler_3d)
    return [Rule(numbered, grid_sampler, reason), Rule([F.grid_sample], grid_sample, reason)]


RULES = spellings(by_indexing, "missing")
