"""Norms and pooling, where `vmap` or forward mode cannot take torch's own.

In forward mode, torch's gradient silently takes a norm's saved statistics for constants. Under `vmap`, cuDNN
refuses the layout of a batch norm's input, the tracer runs a frozen one a sample at a time, and half
precision does not mix with float32 weights.
"""

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import HALF, Argument, autocasts, wide_dtype, widen
from purepen._torch.compat import private
from purepen._torch.compat.private import in_forward_mode, in_transform
from purepen._torch.rules.common import autocast_to_float32, batched
from purepen._torch.rules.piecewise import winners


def _standardised(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    centred = (x := widen(x)) - x.mean(tuple(axes), keepdim=True)
    return centred * (centred.square().mean(tuple(axes), keepdim=True) + eps).rsqrt()


def _affine(z: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int) -> Tensor:
    z = z if weight is None else z * weight.reshape(*weight.shape, *[1] * trailing)
    return z if bias is None else z + bias.reshape(*bias.shape, *[1] * trailing)


def _layer_norm(
    input: Tensor,
    normalized_shape: Argument,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    x, shape = input, normalized_shape
    if not (in_forward_mode() or (x.is_cpu and x.dtype in HALF and batched(x))):
        return NotImplemented
    z = _standardised(x, range(-len(shape) if isinstance(shape, Sequence) else -1, 0), eps)
    return _as_normalised(_affine(z, weight, bias, 0), x)


def _as_normalised(found: Tensor, x: Tensor) -> Tensor:
    """The result in the dtype of a layer or group norm of `x`. CUDA's autocast runs those in float32."""
    return found.to(wide_dtype(x) if x.is_cuda and autocasts(x) else x.dtype)


def _batch_norm(first_axes: list[int], x: Tensor, *args: Argument) -> Tensor:
    """Batch norm, over axis 0 and the positions, or instance norm, over the positions alone."""
    weight, bias, mean, variance, training, momentum, eps, _ = args
    axes, is_tracking = [*first_axes, *range(2, x.ndim)], mean is not None
    is_lone = math.prod(x.shape[axis] for axis in axes) == 1
    fails_under_vmap = batched(x) and (bool(first_axes) or x.dtype in HALF)
    if not training and is_tracking and batched(x):
        gain = (widen(variance) + eps).rsqrt()
        z = _affine(widen(x), gain, -mean * gain, x.ndim - 2)
    elif (
        training
        and not is_lone
        and (in_forward_mode() or (is_tracking and in_transform()) or fails_under_vmap)
    ):
        z = _standardised(x, axes, eps)
        if is_tracking:
            now = torch.var_mean(widen(x.detach()), axes, keepdim=True)
            for old, new in zip((variance, mean), now, strict=True):
                _overwrite(old, old.detach().lerp(new.mean(0).flatten().to(old.dtype), momentum or 0.0))
    else:
        return NotImplemented
    return _affine(z, weight, bias, x.ndim - 2).to(x.dtype)


def _overwrite(old: Tensor, new: Tensor) -> None:
    """`torch.func.grad` forbids a write to a tensor from outside it, so this goes beneath its wrappers."""
    new = torch.empty_like(old).copy_(new)  # so that any axis of `vmap` is where `old` has it
    with private.unobserved():
        private.plain(old).data.copy_(private.plain(new))


def _group_norm(input: Tensor, *args: Argument, **kwargs: Argument) -> Tensor:
    """Group norm, which inside `torch.func` fails on a channels-last input."""
    if not in_transform():
        return NotImplemented
    return _as_normalised(F.group_norm(input.contiguous(), *args, **kwargs), input)


def _max_pool(
    axes: int, with_indices: Function, input: Tensor, *args: Argument, **kwargs: Argument
) -> Tensor:
    """`vmap` runs the gradients of most max poolings a sample at a time, with a warning."""
    if not batched(input) or input.ndim != axes + 2:
        return NotImplemented
    kwargs.pop("return_indices", None)
    input = autocast_to_float32(input) if axes == 3 and input.is_cpu else input
    pooled = winners(axes, input, with_indices(input.detach(), *args, **kwargs)[1])
    # This identity's second derivative is a zero, as the pooling's is. That of the indexing is None.
    return F.leaky_relu(pooled, 1.0) if pooled.is_floating_point() else pooled


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer as one product. Under `vmap`, torch may give every token its own copy of the weight."""
    if input.ndim < 3 or weight.ndim != 2 or not in_transform() or not input.numel():
        return NotImplemented
    return F.linear(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1])


REPLACEMENTS: dict[Function, Function] = {
    **dict.fromkeys((F.layer_norm, torch.layer_norm), _layer_norm),
    torch.batch_norm: functools.partial(_batch_norm, [0]),
    torch.instance_norm: functools.partial(_batch_norm, []),
    F.group_norm: _group_norm,
    F.linear: _linear,
    **{
        getattr(home, name): functools.partial(_max_pool, axes, getattr(F, f"{name}_with_indices"))
        for axes in (1, 2, 3)
        for home, name in (
            (F, f"max_pool{axes}d"),
            (torch, f"max_pool{axes}d"),
            (F, f"adaptive_max_pool{axes}d"),
        )
    },
}
