"""The norm layers, by the closed forms in `batch_norm`, `group_norm` and `layer_norm`."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from purepen._torch.rules.fast.batch_norm import BatchNorm, PurepenBatchNorm
from purepen._torch.rules.fast.common import Sizes, fusable, has_large_input, laid_out_like
from purepen._torch.rules.fast.group_norm import GroupNorm, PurepenGroupNorm
from purepen._torch.rules.fast.layer_norm import LayerNorm, PurepenLayerNorm
from purepen._torch.rules.rewrites.normalisation import fits
from purepen._torch.rules.rule import Rule


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    if input.ndim < 2 or input.shape[1] % num_groups or not fits(input.shape[1:2], input, weight, bias):
        return NotImplemented
    samples, channels = input.shape[:2]
    if not fusable(input):
        return NotImplemented
    weight = input.new_ones(channels) if weight is None else weight
    x = input.contiguous().view(samples, channels, -1)
    y = PurepenGroupNorm.apply(x, weight, bias, GroupNorm(num_groups, eps))
    return laid_out_like(input, y.view(input.shape))


def layer_norm(
    input: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    if not shape or input.shape[-len(shape) :] != shape or not fits(shape, input, weight, bias):
        return NotImplemented
    if not fusable(input):
        return NotImplemented
    x = input.contiguous().view(-1, math.prod(shape))
    weight = x.new_ones(x.shape[1]) if weight is None else weight.flatten()
    bias = None if bias is None else bias.flatten()
    return PurepenLayerNorm.apply(x, weight, bias, LayerNorm(eps)).view(input.shape)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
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
) -> Tensor:
    if input.ndim < 2 or input.numel() <= input.shape[1] or not fusable(input):
        return NotImplemented
    if (running_mean is None) != (running_var is None) or eps <= 0:
        return NotImplemented
    if not fits(input.shape[1:2], input, weight, bias, running_mean, running_var):
        return NotImplemented
    if not training:
        return _frozen_batch_norm(input, running_mean, running_var, weight, bias, eps)
    weight = input.new_ones(input.shape[1]) if weight is None else weight
    return PurepenBatchNorm.apply(input, weight, bias, BatchNorm(running_mean, running_var, momentum, eps))


def _frozen_batch_norm(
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
    gain = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
    shift = -mean * gain if bias is None else -mean * gain + bias
    by_channel = (-1, *[1] * (x.ndim - 2))
    return (x * gain.view(by_channel)).add_(shift.view(by_channel))


RULES = [
    Rule([F.batch_norm], batch_norm, "speed", pays=has_large_input, kernels=["native_batch_norm_backward"]),
    Rule([F.group_norm], group_norm, "speed", kernels=["native_group_norm_backward"]),
    Rule([F.instance_norm], instance_norm, "speed", kernels=["native_group_norm_backward"]),
    Rule([F.layer_norm], layer_norm, "speed", kernels=["native_layer_norm_backward"]),
]
