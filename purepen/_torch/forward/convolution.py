"""A narrow convolution without its stride, for `vmap`, whose backward pass `narrow.py` cannot stop short."""

from torch import Tensor
from torch.nn import functional as F

from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument
from purepen._torch.backward import narrow
from purepen._torch.backward.narrow import phases_as_channels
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
    kernels = narrow.weight_by_phase(weight, stride)
    sizes = zip(input.shape[2:], padding, weight.shape[2:], stride, kernels.shape[2:], strict=True)
    lengths = [(size + 2 * pad - kernel) // step + taps for size, pad, kernel, step, taps in sizes]
    return getattr(F, f"conv{axes}d")(phases_as_channels(input, stride, padding, lengths), kernels, bias)
