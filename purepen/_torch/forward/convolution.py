"""A narrow convolution without its stride, for `vmap`, whose backward pass `narrow.py` cannot stop short."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument
from purepen._torch.backward import narrow
from purepen._torch.compat import private
from purepen._torch.forward.rearranging import per_axis
from purepen._torch.rules.convolution import Convolution


def unstrided(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Argument = 1,
    padding: Argument = 0,
    dilation: Argument = 1,
    groups: int = 1,
) -> Tensor:
    axes = weight.ndim - 2
    if isinstance(padding, str) or input.ndim != weight.ndim or xp.is_small(private.plain(input)):
        return NotImplemented
    stride, padding, dilation = (per_axis(value, axes) for value in (stride, padding, dilation))
    layer = Convolution(stride, padding, dilation, False, [0] * axes, groups)
    if not (input.requires_grad and len(padding) == axes and narrow.is_slow(layer, input)):
        return NotImplemented
    taps = [math.ceil(size / step) for size, step in zip(weight.shape[2:], stride, strict=True)]
    sizes = zip(input.shape[2:], padding, weight.shape[2:], stride, taps, strict=True)
    lengths = [(size + 2 * pad - kernel) // step + tap for size, pad, kernel, step, tap in sizes]
    operands = _by_phase(input, stride, padding, lengths), _by_phase(weight, stride, [0] * axes, taps)
    return getattr(F, f"conv{axes}d")(*operands, bias)


def _by_phase(tensor: Tensor, stride: Sequence[int], before: Sequence[int], lengths: Sequence[int]) -> Tensor:
    """Padded to `lengths` strides along each axis, with each phase of the stride as a channel."""
    sides: list[int] = []
    split: list[int] = []
    for size, step, pad, length in zip(tensor.shape[2:], stride, before, lengths, strict=True):
        sides[:0] = pad, length * step - size - pad
        split += length, step
    phases = F.pad(tensor, sides).reshape(*tensor.shape[:2], *split)
    phases = phases.permute(0, 1, *range(3, phases.ndim, 2), *range(2, phases.ndim, 2))
    return phases.contiguous().flatten(1, 1 + len(stride))
