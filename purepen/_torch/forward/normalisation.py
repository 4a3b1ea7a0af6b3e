"""Norms and pooling, where `vmap` or forward mode cannot take torch's own.

In forward mode, torch's gradient silently takes a norm's saved statistics for constants. Under `vmap`, cuDNN
refuses the layout of a batch norm's input, the tracer runs a frozen one a sample at a time, and half
precision does not mix with float32 weights.
"""

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import HALF, Argument, Arguments, Keywords, autocasts, wide_dtype, widen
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


def _layer_norm(named: Keywords) -> Tensor:
    x, shape = named["input"], named["normalized_shape"]
    if not (in_forward_mode() or (x.is_cpu and x.dtype in HALF and batched(x))):
        return NotImplemented
    z = _standardised(x, range(-len(shape) if isinstance(shape, Sequence) else -1, 0), named["eps"])
    return _as_normalised(_affine(z, named.get("weight"), named.get("bias"), 0), x)


def _as_normalised(found: Tensor, x: Tensor) -> Tensor:
    """In the dtype that a layer or group norm of `x` has. CUDA's autocast runs those in float32."""
    return found.to(wide_dtype(x) if x.is_cuda and autocasts(x) else x.dtype)


def _batch_norm(first_axes: list[int], flag: str, named: Keywords) -> Tensor:
    """Batch norm, over axis 0 and the positions, or instance norm, over the positions alone."""
    x, axes = named["input"], [*first_axes, *range(2, named["input"].ndim)]
    running: Arguments = named.get("running_var"), named.get("running_mean")
    is_tracking, is_lone = running[0] is not None, math.prod(x.shape[axis] for axis in axes) == 1
    fails_under_vmap = batched(x) and (bool(first_axes) or x.dtype in HALF)
    if not named.get(flag, not first_axes):
        if not (is_tracking and batched(x)):
            return NotImplemented
        gain = (widen(running[0]) + named["eps"]).rsqrt()
        z = _affine(widen(x), gain, -running[1] * gain, x.ndim - 2)
    elif not is_lone and (in_forward_mode() or (is_tracking and in_transform()) or fails_under_vmap):
        z = _standardised(x, axes, named["eps"])
        if is_tracking:
            for old, new in zip(running, torch.var_mean(widen(x.detach()), axes, keepdim=True), strict=True):
                _overwrite(
                    old, old.detach().lerp(new.mean(0).flatten().to(old.dtype), named["momentum"] or 0.0)
                )
    else:
        return NotImplemented
    return _affine(z, named.get("weight"), named.get("bias"), x.ndim - 2).to(x.dtype)


def _overwrite(old: Tensor, new: Tensor) -> None:
    """`torch.func.grad` forbids a write to a tensor from outside it, so this goes beneath its wrappers."""
    new = torch.empty_like(old).copy_(new)  # so that any axis of `vmap` is where `old` has it
    with private.unobserved():
        private.plain(old).data.copy_(private.plain(new))


def _by_name(norm: Callable[[Keywords], Tensor], names: str, *args: Argument, **kwargs: Argument) -> Tensor:
    return norm({"eps": 1e-5, "momentum": 0.1} | dict(zip(names.split(), args, strict=False)) | kwargs)


def _group_norm(input: Tensor, *args: Argument, **kwargs: Argument) -> Tensor:
    """Inside `torch.func` it fails on a channels-last input."""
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
    return winners(axes, input, with_indices(input.detach(), *args, **kwargs)[1])


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """One matrix product. Under `vmap`, torch may give every token its own copy of the weight."""
    if input.ndim < 3 or weight.ndim != 2 or not in_transform() or not input.numel():
        return NotImplemented
    return F.linear(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1])


_BATCH, _INSTANCE = (
    functools.partial(_batch_norm, [0], "training"),
    functools.partial(_batch_norm, [], "use_input_stats"),
)
_NORMS: list[tuple[Callable[..., Tensor], Function, str]] = [
    (_layer_norm, F.layer_norm, "input normalized_shape weight bias eps"),
    (_layer_norm, torch.layer_norm, "input normalized_shape weight bias eps"),
    (_BATCH, F.batch_norm, "input running_mean running_var weight bias training momentum eps"),
    (_BATCH, torch.batch_norm, "input weight bias running_mean running_var training momentum eps"),
    (_INSTANCE, F.instance_norm, "input running_mean running_var weight bias use_input_stats momentum eps"),
    (
        _INSTANCE,
        torch.instance_norm,
        "input weight bias running_mean running_var use_input_stats momentum eps",
    ),
]
REPLACEMENTS: dict[Function, Function] = {
    **{op: functools.partial(_by_name, norm, names) for norm, op, names in _NORMS},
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
