"""`grid_sample`, whose kernels have no second derivative in torch 2.11 and before.

On a fixed grid, as an augmentation uses it, it is a linear map, and its first-order kernels are enough.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._torch.arrays import widen
from purepen._torch.compat.private import NODE_TYPES, Node
from purepen._torch.rules.rule import Gradients, Rule, closed_form, is_eager, rewritten, vjp

# In the order of the numbers by which torch's kernels know them.
MODES = ("bilinear", "nearest", "bicubic")
PADDINGS = ("zeros", "border", "reflection")

_HAS_SECOND_DERIVATIVE = "GridSampler3DBackwardBackward0" in NODE_TYPES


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
    """The pixels that the points read along one axis, each with its weight."""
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


def _gradients(
    x: Tensor, grid: Tensor, settings: tuple[int, int, bool], given: Gradients, results: Gradients
) -> Gradients | None:
    def sampled(x: Tensor, grid: Tensor) -> Tensor:
        return by_indexing(x, grid, MODES[settings[0]], PADDINGS[settings[1]], settings[2])

    if grid.requires_grad or not is_eager():
        if _HAS_SECOND_DERIVATIVE and is_eager():
            return None
        return rewritten(sampled, [x, grid], given, results)
    shape = x.shape

    def first(g: Tensor, grid: Tensor) -> Gradients:
        return vjp(sampled, [g.new_zeros(shape), grid], [True, False], [g])[:1]

    def second(needs: Sequence[bool], t: Tensor, g: Tensor, grid: Tensor) -> Gradients:
        return torch.grid_sampler(t, grid, *settings), None

    return *closed_form(results[:1], second, first, given[0], grid), None


def _native(node: Node, given: Gradients, results: Gradients) -> Gradients | None:
    settings = node._saved_interpolation_mode, node._saved_padding_mode, node._saved_align_corners
    return _gradients(node._saved_input, node._saved_grid, settings, given, results)


def _cudnn(node: Node, given: Gradients, results: Gradients) -> Gradients | None:
    """cuDNN's kernel is bilinear, pads with zeros, and aligns the corners."""
    return _gradients(node._saved_self, node._saved_grid, (0, 0, True), given, results)


RULES = {
    "GridSampler2DBackward0": Rule(_native, "missing"),
    "GridSampler3DBackward0": Rule(_native, "missing"),
    "CudnnGridSamplerBackward0": Rule(_cudnn, "missing"),
}
