"""Arithmetic and activations."""

import torch
from torch.nn import functional as F

from tests import float64
from tests.bridge.torch_to_jax.cases.common import INDEX, INF, KINKS, aten, case, rows


@case([0.2, 0.45, 0.8])
def elementary(x):
    names = "sin cos tan asin acos atan sinc sinh cosh tanh asinh atanh exp exp2 expm1 log log2 log10 log1p"
    return rows(*(getattr(x, name)() for name in names.split()), (x + 1).acosh(), -x)


@case([0.2, 0.45, 0.8])
def roots_and_special_functions(x):
    names = "sqrt rsqrt reciprocal erf erfc erfinv"
    # torch's trigamma is a truncated series, good to only nine digits for small arguments.
    return rows(*(getattr(x, name)() for name in names.split()), (x + 20).lgamma(), (x + 20).digamma())


@case(KINKS)
def steps(x):
    rounded = x.floor(), x.ceil(), x.trunc(), x.round(), x.round(decimals=1), x.sign(), x.sgn()
    return x * rows(
        *rounded, x.div(2, rounding_mode="floor"), x.div(2, rounding_mode="trunc"), x % 2, x.fmod(2)
    )


@case((2, 3), (3,))
def binary(x, y):
    basic = x + y, x.add(y, alpha=0.3), x - 2, x.sub(y, alpha=2), 1.5 - x, x * y, x * 0.1, x / y, x / 3
    fused = x.lerp(y, 0.2), x.lerp(y, y), x.addcmul(x, y, value=0.5), x.addcdiv(x, y)
    return rows(*basic, *fused, x.atan2(y), x.hypot(y), x.logaddexp(y), x * INDEX, x + (INDEX > 0))


@case([0.0, 0.5, 2.0], [0.3, 1.0, 1.5])
def powers(x, y):
    return rows(x**2, (-x) ** 3, x**0, x**1, y**-1, y**0.5, x**2.5, 2**x, y ** (x + 1), x.square())


@case(KINKS, KINKS[:6] + KINKS[:5:-1])
def kinks_of_arithmetic(x, y):
    scalars = x.clamp(-1, 1), x.clamp(min=0), x.clamp(max=0.5), x.clamp_min(0), x.clamp_max(1), x.clamp(1, -1)
    tensors = x.clamp(y, y + 1), x.clamp(min=y), x.clamp(max=y), x.maximum(y), x.minimum(y)
    tensors += x.fmax(y), x.fmin(y), (x + 9).copysign(y.detach())
    return rows(x.abs(), *scalars, *tensors) + 0.5


@case((2, 3), (3,))
def selection(x, y):
    broken = x + torch.tensor([INF, -INF, float("nan")]).where(INDEX > 0, 0)
    return rows(
        x.where(x > 0, y), x.masked_fill(x < 0, 2), x.masked_fill(x < 0, y[0]), broken.nan_to_num(1, 2, 3)
    )


# At zero, torch's double backward of prelu takes the other side from its own backward.
@case(KINKS, [0.25], reference=lambda x, slope: x.where(x > 0, slope * x) + 0.5)
def prelu(x, slope):
    return F.prelu(x, slope) + 0.5


@case(KINKS)
def kinked_activations(x):
    rectifiers = F.relu(x), F.leaky_relu(x, 0.2), F.relu6(x), F.threshold(x, 0.5, -1)
    return (
        rows(*rectifiers, F.hardtanh(x), F.hardshrink(x), F.softshrink(x), F.hardswish(x), F.rrelu(x)) + 0.5
    )


@case(KINKS, reference=float64.hardsigmoid)
def hardsigmoid(x):
    return F.hardsigmoid(x)


@case(KINKS)
def smooth_activations(x):
    exponential = (
        F.elu(x, 0.7),
        F.selu(x),
        F.celu(x, 2.0),
        F.softplus(x),
        F.softplus(x, 2, 4),
        F.logsigmoid(x),
    )
    gated = F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.mish(x)
    return rows(*exponential, *gated, x.sigmoid(), F.softsign(x), F.tanhshrink(x)), F.glu(x)


@case((3, 4))
def softmaxes(x):
    masked = x + torch.tensor([[0], [-INF], [0]])
    return rows(x.softmax(0), x.log_softmax(-1), F.softmin(x, 1), aten._safe_softmax(masked, -1))


@case((2, 3, 4, 4))
def random_activations(x):
    dropped = F.dropout(x, 0.3), F.dropout2d(x, 0.5), F.alpha_dropout(x, 0.2, True)
    fused = torch.native_dropout(x, 0.4, True)[0], F.rrelu(x, training=True), F.rrelu_(x * 1, training=True)
    return rows(
        *dropped,
        *fused,
        x * torch.empty_like(x).normal_(),
        x + x.clone().uniform_(),
        x * x.sigmoid().bernoulli(),
    )
