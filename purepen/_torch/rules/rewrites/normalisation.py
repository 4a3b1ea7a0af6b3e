"""Normalisation layers, spelled out.

torch's kernels silently treat their saved statistics as constants from the third derivative on, and its batch
norm is refused inside `torch.func` in training mode. Each function here also serves its `native_` twin,
which returns the statistics as well.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Argument, widen
from purepen._torch.compat.private import is_tracing
from purepen._torch.rules.common import batched
from purepen._torch.rules.rule import Rule


class Normalised(NamedTuple):
    output: Tensor
    mean: Tensor
    scale: Tensor


def fits(shape: Sequence[int], x: Tensor, *affine: Tensor | None) -> bool:
    """Whether torch's op would accept these."""
    dtypes = (x.dtype, torch.promote_types(x.dtype, torch.float32))
    fitting = (part is None or (part.shape == tuple(shape) and part.dtype in dtypes) for part in affine)
    return x.is_floating_point() and x.numel() > 0 and all(fitting)


def standardised(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result; then, as constants, the mean, the variance and the factor that scaled it."""
    x = widen(x)
    mean = x.mean(tuple(axes), keepdim=True)
    centred = x - mean
    variance = centred.square().mean(tuple(axes), keepdim=True)
    scale = (variance + eps).rsqrt()
    return centred * scale, mean.detach(), variance.detach(), scale.detach()


def _affine(z: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int, like: Tensor) -> Tensor:
    index = (..., *[None] * trailing)
    z = z if weight is None else z * weight[index]
    return (z if bias is None else z + bias[index]).to(like.dtype)


def _group(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Normalised | None:
    if x.ndim < 2 or x.shape[1] % groups or not fits(x.shape[1:2], x, weight, bias):
        return None
    z, mean, _, scale = standardised(x.reshape(x.shape[0], groups, -1), [2], eps)
    output = _affine(z.view(x.shape), weight, bias, x.ndim - 2, x)
    return Normalised(output, mean[..., 0], scale[..., 0])


def _layer(
    x: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Normalised | None:
    shape = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not shape or x.shape[-len(shape) :] != shape or not fits(shape, x, weight, bias):
        return None
    z, mean, _, scale = standardised(x, range(-len(shape), 0), eps)
    return Normalised(_affine(z, weight, bias, 0, x), mean, scale)


def frozen_norm(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    """A gain and a shift. torch's own op would send its zero second derivative through the forward graph."""
    if mean is None or variance is None or mean.requires_grad or variance.requires_grad:
        return NotImplemented
    gain = (widen(variance) + eps).rsqrt()
    gain = gain if weight is None else gain * weight
    shift = -mean * gain if bias is None else -mean * gain + bias
    by_channel = (-1, *[1] * (x.ndim - 2))
    return (x * gain.view(by_channel)).add_(shift.view(by_channel)).to(x.dtype)


def _frozen(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor | None, var: Tensor | None, eps: float
) -> Normalised | None:
    """The tracer turns torch's op into one that `vmap` runs a sample at a time."""
    if mean is None or var is None or not (is_tracing() and batched(x) and fits(x.shape[1:2], x, mean, var)):
        return None
    output = frozen_norm(x, mean, var, weight, bias, eps)
    return None if output is NotImplemented else Normalised(output, mean[:0], widen(var[:0]))


def _tracking(first_axes: list[int]) -> Callable[..., Normalised | None]:
    """Batch norm, over axis 0 and the positions, or instance norm, over the positions alone."""

    def normalise(
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        uses_input: bool,
        momentum: float | None,
        eps: float,
    ) -> Normalised | None:
        axes = [*first_axes, *range(2, x.ndim)]
        if x.ndim < 2 or not fits(x.shape[1:2], x, weight, bias):
            return None
        if not uses_input:
            return _frozen(x, weight, bias, running_mean, running_var, eps)
        if (count := math.prod(x.shape[axis] for axis in axes)) == 1:
            return None
        z, mean, variance, scale = standardised(x, axes, eps)
        for running, seen in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
            if running is not None:
                running.copy_(running.lerp(seen.mean(0).flatten().to(running.dtype), momentum or 0.0))
        output = _affine(z, weight, bias, x.ndim - 2, x)
        return Normalised(output, mean.flatten(), scale.flatten())

    return normalise


def _rms(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Normalised | None:
    if not shape or x.shape[-len(shape) :] != tuple(shape) or not fits(shape, x, weight):
        return None
    wide = widen(x)
    squares = wide.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    scale = (squares + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return Normalised(_affine(wide * scale, weight, None, 0, x), squares, scale)


_DEFAULTS = {"eps": 1e-5, "momentum": 0.1, "use_input_stats": True}
_GROUP, _LAYER = "input num_groups weight bias eps", "input normalized_shape weight bias eps"
_TRACKING = "input weight bias running_mean running_var {} momentum eps"
_FUNCTIONAL = "input running_mean running_var weight bias {} momentum eps"


def _spelling(
    norm: Callable[..., Normalised | None],
    takes: str,
    given: str = "",
    *,
    native: bool = False,
    **defaults: Any,
) -> Function:
    """`norm`, whose arguments are named in `takes`, for an op whose own are in the order `given`."""

    def rewrite(*args: Argument, **kwargs: Argument) -> Argument:
        named = _DEFAULTS | defaults | dict(zip((given or takes).split(), args, strict=False)) | kwargs
        found = norm(*map(named.get, takes.split()))
        return NotImplemented if found is None else tuple(found) if native else found.output

    return rewrite


_BATCH, _INSTANCE = _TRACKING.format("training"), _TRACKING.format("use_input_stats")
_NATIVE_GROUP = "input weight bias N C HxW group eps"
_SPELLINGS: list[tuple[list[Function], Function]] = [
    ([F.group_norm, torch.group_norm], _spelling(_group, _GROUP)),
    ([torch.native_group_norm], _spelling(_group, "input group weight bias eps", _NATIVE_GROUP, native=True)),
    ([F.layer_norm, torch.layer_norm], _spelling(_layer, _LAYER)),
    ([torch.native_layer_norm], _spelling(_layer, _LAYER, native=True)),
    ([F.rms_norm, torch.rms_norm], _spelling(_rms, "input normalized_shape weight eps", eps=None)),
    ([F.batch_norm], _spelling(_tracking([0]), _BATCH, _FUNCTIONAL.format("training"))),
    ([torch.batch_norm], _spelling(_tracking([0]), _BATCH)),
    ([torch.native_batch_norm], _spelling(_tracking([0]), _BATCH, native=True)),
    ([F.instance_norm], _spelling(_tracking([]), _INSTANCE, _FUNCTIONAL.format("use_input_stats"))),
    ([torch.instance_norm], _spelling(_tracking([]), _INSTANCE)),
]
RULES = [Rule(ops, replacement, "missing", order=3) for ops, replacement in _SPELLINGS]
