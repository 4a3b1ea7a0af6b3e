"""What the rules share: questions about a tensor, autocast, and a way to change a value's derivatives."""

import torch
from torch import Tensor

from purepen._torch.arrays import Argument, autocast_dtype, autocasts, widen
from purepen._torch.compat import private

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def batched(*tensors: Tensor | None) -> bool:
    """Whether any tensor has a hidden `vmap` axis."""
    return any(t is not None and torch.func.debug_unwrap(t).ndim != t.ndim for t in tensors)


def layout_of(x: Tensor) -> torch.memory_format:
    """Channels-last if `x` is so, and is not contiguous as well. The rules' derivatives keep it."""
    if (layout := _CHANNELS_LAST.get(x.ndim)) is None or x.is_contiguous() or private.in_transform():
        return torch.contiguous_format
    return layout if x.is_contiguous(memory_format=layout) else torch.contiguous_format


def autocast_to_float32(x: Tensor) -> Tensor:
    """`x` as an op on autocast's float32 list receives it."""
    return widen(x) if autocasts(x) else x


def autocast_to_lower(x: Tensor | None) -> Argument:
    """`x` as an operand of a matrix product under autocast."""
    if x is None or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    return x if (dtype := autocast_dtype(x.device.type)) is None else x.to(dtype)


def in_front(size: int, tensor: Tensor | None, axis: int | None) -> Argument:
    """The tensor with its mapped axis, of that `size`, first. This is for a Function's `vmap` rule."""
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def with_derivatives_of(surrogate: Tensor, value: Tensor) -> Tensor:
    """Exactly `value`, differentiated as if it were the finite `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())
