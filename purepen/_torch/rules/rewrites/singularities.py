"""Element-wise ops with a point where torch defines the first derivative but the second is NaN."""

import math

import torch
from torch import Tensor

from purepen._torch.arrays import widen
from purepen._torch.rules.common import builtin
from purepen._torch.rules.rule import Rule

# Enough terms of sin(t) / t, in powers of t squared, for float64 below t = pi * _SERIES_RADIUS.
_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
_SERIES_RADIUS = 0.05


def angle(input: Tensor) -> Tensor:
    """The phase of a spectrum, which is zero wherever the signal is silent."""
    if not input.is_complex():
        return NotImplemented
    zero = input == 0
    return torch.where(zero, input.detach().angle(), torch.where(zero, 1, input).angle())


def sgn(input: Tensor) -> Tensor:
    if not input.is_complex():
        return NotImplemented
    zero = input == 0
    return torch.where(zero, 0, torch.where(zero, 1, input).sgn())


def atan2(input: Tensor, other: Tensor) -> Tensor:
    if not (input.is_floating_point() and other.is_floating_point()) or input.device != other.device:
        return NotImplemented
    origin = (input == 0) & (other == 0)
    at_origin = torch.atan2(input.detach(), other.detach())
    return torch.where(
        origin, at_origin, torch.atan2(input, torch.where(origin, 1, other).to(at_origin.dtype))
    )


def sinc(input: Tensor) -> Tensor:
    """Smooth at zero, so its series is used there."""
    if not input.is_floating_point():
        return NotImplemented
    x = widen(input)
    near = x.abs() < _SERIES_RADIUS
    square = (math.pi * torch.where(near, x, 0)).square()
    series = torch.zeros_like(x)
    for coefficient in reversed(_SERIES):
        series = series * square + coefficient
    return torch.where(near, series, torch.where(near, 1, x).sinc()).to(input.dtype)


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The native backward divides by zero at 0 and 1 before it masks what `eps` clamps."""
    if eps is None or not 0 < eps < 0.5 or not input.is_floating_point():
        return NotImplemented
    clamped = (input < eps) | (input > 1 - eps)
    return torch.where(clamped, input.detach().logit(eps), torch.where(clamped, 0.5, input).logit(eps))


RULES = [
    Rule([torch.angle, Tensor.angle], builtin(angle), "nan"),
    Rule([torch.sgn, Tensor.sgn], builtin(sgn), "nan"),
    Rule([torch.atan2, Tensor.atan2, torch.arctan2, Tensor.arctan2], builtin(atan2), "nan"),
    Rule([torch.sinc, Tensor.sinc, torch.special.sinc], builtin(sinc), "nan"),
    Rule([torch.logit, Tensor.logit, torch.special.logit], builtin(logit), "nan"),
]
