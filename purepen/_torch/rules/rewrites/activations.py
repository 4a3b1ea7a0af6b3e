"""Element-wise ops with no second derivative, one that overflows, or no `vmap` rule."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.arrays import widen
from purepen._torch.rules.common import batched, builtin
from purepen._torch.rules.layout import overwritten
from purepen._torch.rules.rule import Rule


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`hardsigmoid_backward` has no derivative. Like it, `hardtanh` has slope 0 at both kinks."""
    if not input.is_floating_point():
        return NotImplemented
    if inplace:
        return overwritten(input, hardsigmoid(input.clone()))
    return ((F.hardtanh(widen(input), -3.0, 3.0) + 3) / 6).to(input.dtype)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """The native second derivative is NaN once `exp(x)` overflows: from 11 in float16, 89 in float32."""
    if not input.is_floating_point():
        return NotImplemented
    if inplace:
        return overwritten(input, mish(input.clone()))
    x = widen(input)
    return (x * F.softplus(x).tanh()).to(input.dtype)


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """`vmap` refuses the native op, even in evaluation mode."""
    if not batched(input) or lower > upper:
        return NotImplemented
    if not training:
        return F.leaky_relu(input, (lower + upper) / 2, inplace)
    slope = torch.where(input > 0, 1, lower + (upper - lower) * torch.rand_like(input))
    return input.mul_(slope) if inplace else input * slope


def _torch_rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    return rrelu(input, lower, upper, training) if generator is None else NotImplemented


def _torch_rrelu_(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> Tensor:
    return rrelu(input, lower, upper, training, inplace=True) if generator is None else NotImplemented


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """The native second derivative is NaN once `exp(input - other)` overflows, as against a mask."""
    dtype = torch.result_type(input, other)
    if not dtype.is_floating_point or input.device != other.device:
        return NotImplemented
    a, b = widen(input.to(dtype)), widen(other.to(dtype))
    peak = torch.maximum(a, b).detach().nan_to_num(0, 0, 0)
    return (peak + ((a - peak).exp() + (b - peak).exp()).log()).to(dtype)


def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    """As `logaddexp`, in base 2."""
    dtype = torch.result_type(input, other)
    if not dtype.is_floating_point or input.device != other.device:
        return NotImplemented
    return (logaddexp(widen(input) * math.log(2), widen(other) * math.log(2)) / math.log(2)).to(dtype)


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """The native backward takes the cotangent's logarithm, so an unused entry makes its derivative NaN."""
    if not input.is_floating_point() or not -input.ndim <= dim < input.ndim:
        return NotImplemented
    sums = widen(input).movedim(dim, 0).clone()
    for step in (2**power for power in range(max(len(sums) - 1, 0).bit_length())):
        sums = torch.cat([sums[:step], logaddexp(sums[step:], sums[:-step])])
    return sums.movedim(0, dim).to(input.dtype)


RULES = [
    Rule([torch.logcumsumexp, Tensor.logcumsumexp], builtin(logcumsumexp), "nan"),
    Rule([F.hardsigmoid], hardsigmoid, "missing"),
    Rule([F.mish], mish, "nan"),
    Rule([F.rrelu], rrelu, "vmap"),
    Rule([torch.rrelu], builtin(_torch_rrelu), "vmap"),
    Rule([torch.rrelu_], builtin(_torch_rrelu_), "vmap"),
    Rule([torch.logaddexp, Tensor.logaddexp], builtin(logaddexp), "nan"),
    Rule([torch.logaddexp2, Tensor.logaddexp2], builtin(logaddexp2), "nan"),
]
