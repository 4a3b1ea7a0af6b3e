"""Products, convolutions and Fourier transforms."""

import math
from collections.abc import Sequence

import torch
from jax.lax import ConvDimensionNumbers, FftType
from torch import Tensor
from torch.nn import functional as F

from purepen._bridge.jax_to_torch.translations.shapes import padded
from purepen._bridge.jax_to_torch.translations.table import Ints, Out, translates

_CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_TRANSFORMS = {
    FftType.FFT: torch.fft.fftn,
    FftType.IFFT: torch.fft.ifftn,
    FftType.RFFT: torch.fft.rfftn,
    FftType.IRFFT: torch.fft.irfftn,
}


@translates("dot_general")
def dot_general(
    out: Out, x: Tensor, y: Tensor, *, dimension_numbers: Sequence[tuple[Ints, Ints]], **_: object
) -> Tensor:
    def as_matrices(operand: Tensor, summed: Ints, batch: Ints) -> Tensor:
        free = [axis for axis in range(operand.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(operand.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        return operand.to(out.dtype).permute((*batch, *free, *summed)).reshape(sizes if batch else sizes[1:])

    left, right = map(as_matrices, (x, y), *dimension_numbers)
    return (left @ right.mT).reshape(out.shape)


@translates("conv_general_dilated", covers=lambda equation: len(equation.params["padding"]) in _CONVOLUTIONS)
def conv_general_dilated(
    out: Out,
    x: Tensor,
    weight: Tensor,
    *,
    window_strides: Ints,
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    dimension_numbers: ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    **_: object,
) -> Tensor:
    if not math.prod(out.shape):
        return x.new_zeros(out.shape, dtype=out.dtype)
    x_axes, weight_axes, out_axes = map(tuple, dimension_numbers)
    x, weight = x.to(out.dtype).permute(x_axes), weight.to(out.dtype).permute(weight_axes)
    if batch_group_count > 1:
        x = x.unflatten(0, (batch_group_count, -1)).transpose(0, 1).flatten(1, 2)
    even = [max(min(ends), 0) for ends in padding]
    rest = [(a - n, b - n, step - 1) for (a, b), n, step in zip(padding, even, lhs_dilation, strict=True)]
    x, groups = padded(x, [(0, 0, 0), (0, 0, 0), *rest], 0), feature_group_count * batch_group_count
    found = _CONVOLUTIONS[len(padding)](x, weight, None, window_strides, even, rhs_dilation, groups)
    return found.movedim(tuple(range(found.ndim)), out_axes)


@translates("fft")
def fft(out: Out, x: Tensor, *, fft_type: FftType, fft_lengths: Ints) -> Tensor:
    return _TRANSFORMS[fft_type](x, tuple(fft_lengths), tuple(range(-len(fft_lengths), 0)))
