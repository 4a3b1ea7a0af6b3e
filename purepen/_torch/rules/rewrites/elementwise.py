"""Element-wise ops whose second derivative is missing, overflows, or is NaN where the first is defined."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.arrays import widen
from purepen._torch.compat.private import Node
from purepen._torch.rules.common import with_derivatives_of
from purepen._torch.rules.rewrites.general import away_from, is_real, rewrite
from purepen._torch.rules.rule import Gradients, Rule

# Enough terms of sin(t) / t, in powers of t squared, for float64 below t = pi * _SERIES_RADIUS.
_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
_SERIES_RADIUS = 0.05
_SIXTH = 0.1666666716337204


def _hardsigmoid(node: Node, given: Gradients, results: Gradients) -> Gradients:
    """The rule for a kernel that has no derivative. Its slope is the float32 nearest to 1/6, as here."""
    return [torch.ops.aten.hardtanh_backward(given[0], node._saved_self, -3, 3) * _SIXTH]


def mish(x: Tensor) -> Tensor:
    """The native second derivative is NaN once `exp(x)` overflows: from 11 in float16, 89 in float32."""
    x = widen(x)
    return x * F.softplus(x).tanh()


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """The native second derivative is NaN once `exp(a - b)` overflows, as against a mask."""
    a, b = widen(a), widen(b)
    peak = torch.maximum(a, b).detach().nan_to_num(0, 0, 0)
    return peak + ((a - peak).exp() + (b - peak).exp()).log()


def _logaddexp2(a: Tensor, b: Tensor) -> Tensor:
    return _logaddexp(widen(a) * math.log(2), widen(b) * math.log(2)) / math.log(2)


def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """The native backward takes the cotangent's logarithm, so an unused entry makes its derivative NaN."""
    sums = torch.atleast_1d(widen(x)).movedim(dim, 0)
    for step in (2**power for power in range(max(len(sums) - 1, 0).bit_length())):
        sums = torch.cat([sums[:step], _logaddexp(sums[step:], sums[:-step])])
    return sums.movedim(0, dim).view_as(x)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    return away_from((y == 0) & (x == 0), y.atan2, x)


def _sinc(x: Tensor) -> Tensor:
    """Smooth at zero, so its series is used there."""
    x = widen(x)
    near = x.abs() < _SERIES_RADIUS
    square = (math.pi * torch.where(near, x, 0)).square()
    series = torch.zeros_like(x)
    for coefficient in reversed(_SERIES):
        series = series * square + coefficient
    return torch.where(near, series, away_from(near, torch.sinc, x))


def _logit(x: Tensor, eps: float) -> Tensor:
    """The native backward divides by zero at 0 and 1 before it masks what `eps` clamps."""
    return away_from((x < eps) | (x > 1 - eps), torch.logit, x, 0.5)


def _power(x: Tensor, exponent: float) -> Tensor:
    return away_from(x == 0, lambda x: x**exponent, x)


def _is_flat_at_zero(power: Node) -> bool:
    """Whether a power's first derivative is zero at zero, while its second is infinite.

    That holds of an exponent between 1 and 2, and of the root in `lp_pool`, whose infinite slope torch masks
    by taking it of `(sign(total) * relu(abs(total))) * count`.
    """
    exponent = power._saved_exponent
    if type(exponent) is not float or not 0 < exponent < 2:
        return False
    product = power.next_functions[0][0]
    if exponent >= 1 or not product.name().startswith("MulBackward"):
        return exponent > 1
    factors = getattr(product.next_functions[0][0], "next_functions", ())
    return [type(factor).__name__ for factor, _ in factors] == ["SignBackward0", "ReluBackward0"]


def fake_quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    quant_min: int,
    quant_max: int,
    grad_factor: float = 1,
    axis: int = -1,
) -> Tensor:
    """Quantisation with a learned scale. The kernel for its straight-through gradient has no derivative."""
    low, high, shape = quant_min, quant_max, (-1, *[1] * (x.ndim - axis - 1)) if axis >= 0 else ()
    scale, zero_point = scale.reshape(shape), zero_point.reshape(shape)
    scale = with_derivatives_of(scale * grad_factor, scale)
    zero_point = with_derivatives_of(zero_point * grad_factor, zero_point.round().clamp(low, high))
    steps = widen(x) * scale.reciprocal()
    level = with_derivatives_of(steps, steps.round()) + zero_point
    inside = (low <= level) & (level <= high)
    return ((torch.where(inside, level, level.detach().clamp(low, high)) - zero_point) * scale).to(x.dtype)


_QUANTIZE = "self scale zero_point quant_min quant_max grad_factor"
RULES = {
    "HardsigmoidBackward0": Rule(_hardsigmoid, "missing"),
    "MishBackward0": rewrite(mish, "nan", "self"),
    "LogaddexpBackward0": rewrite(_logaddexp, "nan", "self other", lambda a, b: is_real(a) and is_real(b)),
    "Logaddexp2Backward0": rewrite(_logaddexp2, "nan", "self other"),
    "LogcumsumexpBackward0": rewrite(_logcumsumexp, "nan", "self dim", is_real),
    "AngleBackward0": rewrite(lambda z: away_from(z == 0, torch.angle, z), "nan", "self", torch.is_complex),
    "SgnBackward0": rewrite(lambda z: away_from(z == 0, torch.sgn, z), "nan", "self", torch.is_complex),
    "Atan2Backward0": rewrite(_atan2, "nan", "self other"),
    "SincBackward0": rewrite(_sinc, "nan", "self", is_real),
    "LogitBackward0": rewrite(_logit, "nan", "self eps", lambda x, eps: 0 < (eps or 0) < 0.5),
    "PowBackward0": rewrite(_power, "nan", "self exponent")._replace(applies=_is_flat_at_zero),
    "FakeQuantizeLearnablePerTensorAffineBackward0": rewrite(fake_quantize, "missing", _QUANTIZE),
    "FakeQuantizeLearnablePerChannelAffineBackward0": rewrite(fake_quantize, "missing", f"{_QUANTIZE} axis"),
}
