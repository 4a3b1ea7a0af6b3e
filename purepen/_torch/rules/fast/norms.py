"""The norm layers, by the closed forms in `batch_norm`, `group_norm` and `layer_norm`."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.nn import functional as F

from purepen._torch import arrays as xp
from purepen._torch.rules.fast.batch_norm import BatchNorm, PurepenBatchNorm
from purepen._torch.rules.fast.common import Sizes, as_autocast_has_it, fusable, has_large_input
from purepen._torch.rules.fast.group_norm import GroupNorm, PurepenGroupNorm
from purepen._torch.rules.fast.layer_norm import LayerNorm, PurepenLayerNorm
from purepen._torch.rules.layout import on_contiguous
from purepen._torch.rules.rewrites.normalisation import fits, frozen_norm
from purepen._torch.rules.rule import Rule


def _try_group_norm(x: Tensor) -> Tensor:
    return F.group_norm(x, 1)


def _try_layer_norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[1:])


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    like: Callable[[Tensor], Tensor] = _try_group_norm,
) -> Tensor:
    if input.ndim < 2 or input.shape[1] % num_groups or not fits(input.shape[1:2], input, weight, bias):
        return NotImplemented
    if not fusable(input):
        return NotImplemented
    input, weight, bias = as_autocast_has_it(like, input, weight, bias)
    gain, norm = _gain(weight, input.shape[1], bias, input), GroupNorm(num_groups, eps)
    return on_contiguous(
        lambda x: PurepenGroupNorm.apply(x.view(*x.shape[:2], -1), gain, bias, norm).view(x.shape),
        input,
        like,
    )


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
    input, weight, bias = as_autocast_has_it(_try_layer_norm, input, weight, bias)
    x = input.contiguous().view(-1, math.prod(shape))
    weight = _gain(weight, x.shape[1], bias, x).flatten()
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
    if input.dtype not in xp.HALF:
        return group_norm(input, input.shape[1], weight, bias, eps, like=F.instance_norm)
    if not (fusable(input) and fits(input.shape[1:2], input, weight, bias)):
        return NotImplemented
    # As torch does. Only batch norm's kernels take float32 weights beside such an input on every device.
    samples, norm = input.shape[0], BatchNorm(None, None, momentum, eps)
    gain = xp.widen(_gain(weight, input.shape[1], input)).repeat(samples)
    shift = None if bias is None else xp.widen(bias).repeat(samples)
    return on_contiguous(
        lambda x: PurepenBatchNorm.apply(x.view(1, gain.shape[0], -1), gain, shift, norm).view(x.shape),
        input,
        F.instance_norm,
    )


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
        return frozen_norm(input, running_mean, running_var, weight, bias, eps)
    weight = _gain(weight, input.shape[1], bias, running_mean, input)
    return PurepenBatchNorm.apply(input, weight, bias, BatchNorm(running_mean, running_var, momentum, eps))


def _gain(weight: Tensor | None, size: int, *likes: Tensor | None) -> Tensor:
    """A kernel's parameters share one dtype, which may be float32 beside an input in half precision."""
    return next(like for like in likes if like is not None).new_ones(size) if weight is None else weight


RULES = [
    Rule([F.batch_norm], batch_norm, "speed", pays=has_large_input, kernels=["native_batch_norm_backward"]),
    Rule([F.group_norm], group_norm, "speed", kernels=["native_group_norm_backward"]),
    Rule([F.instance_norm], instance_norm, "speed", kernels=["native_group_norm_backward"]),
    Rule([F.layer_norm], layer_norm, "speed", kernels=["native_layer_norm_backward"]),
]
