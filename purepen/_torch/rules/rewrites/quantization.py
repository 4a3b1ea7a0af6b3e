"""Fake quantisation with a learned scale, whose straight-through gradient cannot be differentiated."""

import torch
from torch import Tensor

from purepen._torch.compat.features import find
from purepen._torch.rules.common import builtin, with_derivatives_of
from purepen._torch.rules.rule import Rule


def _fake_quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, grad_factor: float
) -> Tensor:
    scale = with_derivatives_of(scale * grad_factor, scale)
    zero_point = with_derivatives_of(zero_point * grad_factor, zero_point.round().clamp(low, high))
    steps = x * scale.reciprocal()
    level = with_derivatives_of(steps, steps.round()) + zero_point
    inside = (low <= level) & (level <= high)
    return ((torch.where(inside, level, level.detach().clamp(low, high)) - zero_point) * scale).to(x.dtype)


def per_tensor(
    input: Tensor, scale: Tensor, zero_point: Tensor, quant_min: int, quant_max: int, grad_factor: float = 1.0
) -> Tensor:
    if scale.numel() != 1 or zero_point.numel() != 1 or quant_min > quant_max:
        return NotImplemented
    return _fake_quantize(input, scale.reshape(()), zero_point.reshape(()), quant_min, quant_max, grad_factor)


def per_channel(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    axis: int,
    quant_min: int,
    quant_max: int,
    grad_factor: float = 1.0,
) -> Tensor:
    if (
        not 0 <= axis < input.ndim
        or not scale.shape == zero_point.shape == (input.shape[axis],)
        or quant_min > quant_max
    ):
        return NotImplemented
    shape = (-1,) + (1,) * (input.ndim - axis - 1)
    return _fake_quantize(
        input, scale.reshape(shape), zero_point.reshape(shape), quant_min, quant_max, grad_factor
    )


RULES = [
    Rule([find("_fake_quantize_learnable_per_tensor_affine")], builtin(per_tensor), "missing"),
    Rule([find("_fake_quantize_learnable_per_channel_affine")], builtin(per_channel), "missing"),
]
