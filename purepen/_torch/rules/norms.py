"""Normalisation layers.

Outside `torch.func` they use the closed forms in `group_norm` and `layer_norm`. Inside, they are spelled
out: torch's kernels silently treat the saved statistics as constants from the third derivative on, and its
batch norm is refused there in training mode.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._torch import arrays as xp
from purepen._torch import private
from purepen._torch.rules.common import fusable, laid_out_like
from purepen._torch.rules.group_norm import PurepenGroupNorm
from purepen._torch.rules.layer_norm import PurepenLayerNorm


def _fits(shape: Sequence[int], x: Tensor, *affine: Tensor | None) -> bool:
    """Whether torch's op would accept these."""
    dtypes = (x.dtype, xp.wide_dtype(x))
    fitting = (part is None or (part.shape == tuple(shape) and part.dtype in dtypes) for part in affine)
    return x.is_floating_point() and x.numel() > 0 and all(fitting)


def _standardised(x: Tensor, axes: tuple[int, ...], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    x = xp.widen(x)
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    variance = centred.square().mean(axes, keepdim=True)
    return centred * (variance + eps).rsqrt(), mean, variance


def _affine(
    z: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int, dtype: torch.dtype
) -> Tensor:
    index = (..., *[None] * trailing)
    z = z if weight is None else z * weight[index]
    return (z if bias is None else z + bias[index]).to(dtype)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if input.ndim < 2 or input.shape[1] % num_groups or not _fits(input.shape[1:2], input, weight, bias):
        return NotImplemented
    samples, channels = input.shape[:2]
    if private.in_transform():
        z = _standardised(input.reshape(samples, num_groups, -1), (2,), eps)[0]
        return _affine(z.view(input.shape), weight, bias, input.ndim - 2, input.dtype)
    if not fusable(input):
        return NotImplemented
    weight = input.new_ones(channels) if weight is None else weight
    x = input.contiguous().view(samples, channels, -1)
    return laid_out_like(input, PurepenGroupNorm.apply(x, weight, bias, num_groups, eps).view(input.shape))


def layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    if not shape or input.shape[-len(shape) :] != shape or not _fits(shape, input, weight, bias):
        return NotImplemented
    if private.in_transform():
        return _affine(
            _standardised(input, tuple(range(-len(shape), 0)), eps)[0], weight, bias, 0, input.dtype
        )
    if not fusable(input):
        return NotImplemented
    x = input.contiguous().view(-1, math.prod(shape))
    weight = x.new_ones(x.shape[1]) if weight is None else weight.flatten()
    return PurepenLayerNorm.apply(x, weight, None if bias is None else bias.flatten(), eps).view(input.shape)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats or running_mean is not None or math.prod(input.shape[2:]) == 1:
        return NotImplemented
    return group_norm(input.contiguous(), input.shape[1], weight, bias, eps)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if (
        not training
        or not private.in_transform()
        or input.ndim < 2
        or not _fits(input.shape[1:2], input, weight, bias)
    ):
        return NotImplemented
    count = input.numel() // input.shape[1]
    if count == 1:
        return NotImplemented
    z, mean, variance = _standardised(input, (0, *range(2, input.ndim)), eps)
    for running, seen in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
        if running is not None:
            running.copy_(running.lerp(seen.detach().flatten().to(running.dtype), momentum))
    return _affine(z, weight, bias, input.ndim - 2, input.dtype)


def _in_transforms_only(rule: Any) -> Any:
    return lambda *args, **kwargs: rule(*args, **kwargs) if private.in_transform() else NotImplemented


RULES: dict[Any, Any] = {
    F.group_norm: group_norm,
    F.layer_norm: layer_norm,
    F.instance_norm: instance_norm,
    F.batch_norm: batch_norm,
}
SPELLED_OUT: dict[Any, Any] = {op: _in_transforms_only(rule) for op, rule in RULES.items()}
