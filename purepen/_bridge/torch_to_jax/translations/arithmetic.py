"""Element-wise mathematics and selection, with torch's derivatives at the kinks."""

from collections.abc import Callable

import jax.numpy as jnp
import torch
from jax import lax
from jax.scipy import special
from jax.typing import ArrayLike

from purepen._bridge.torch_to_jax.translations.table import Array, Out, translates

PLAIN: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinc")},
    **{name: getattr(jnp, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "hypot")},
    **{name: getattr(jnp, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: getattr(jnp, name) for name in ("sqrt", "reciprocal", "floor", "ceil", "trunc", "sign")},
    **{name: getattr(special, name) for name in ("erf", "erfc", "erfinv", "digamma")},
    "neg": jnp.negative,
    "rsqrt": lax.rsqrt,
    "lgamma": special.gammaln,
    "logaddexp": jnp.logaddexp,
    "remainder": jnp.remainder,
    "fmod": jnp.fmod,
}


def _promoting(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda out, *operands: function(*map(out.cast, operands))


for _name, _function in PLAIN.items():
    translates(_name)(_promoting(_function))


def _scaled(out: Out, x: ArrayLike, factor: ArrayLike) -> Array:
    return out.cast(x) if isinstance(factor, int) and factor == 1 else out.cast(x) * out.cast(factor)


@translates("add", lifts_scalars=True)
def add(out: Out, x: Array, y: ArrayLike, alpha: ArrayLike) -> Array:
    return out.cast(x) + _scaled(out, y, alpha)


@translates("sub", lifts_scalars=True)
def sub(out: Out, x: ArrayLike, y: ArrayLike, alpha: ArrayLike) -> Array:
    return out.cast(x) - _scaled(out, y, alpha)


@translates("rsub", lifts_scalars=True)
def rsub(out: Out, x: Array, y: ArrayLike, alpha: ArrayLike) -> Array:
    return sub(out, y, x, alpha)


@translates("mul", lifts_scalars=True)
def mul(out: Out, x: Array, y: ArrayLike) -> Array:
    return _scaled(out, x, y)


@translates("div", lifts_scalars=True)
def div(out: Out, x: Array, y: ArrayLike, rounding: str | None = None) -> Array:
    x, y = out.cast(x), out.cast(y)
    if rounding is None:
        return x / y
    return lax.stop_gradient(jnp.floor_divide(x, y) if rounding == "floor" else jnp.trunc(x / y))


@translates("lerp", lifts_scalars=True)
def lerp(out: Out, start: Array, end: Array, weight: ArrayLike) -> Array:
    start, end, weight = map(out.cast, (start, end, weight))
    return jnp.where(
        jnp.abs(weight) < 0.5, start + weight * (end - start), end - (1 - weight) * (end - start)
    )


@translates("addcmul", lifts_scalars=True)
def addcmul(out: Out, x: Array, a: Array, b: Array, value: ArrayLike) -> Array:
    return add(out, x, mul(out, a, b), value)


@translates("addcdiv", lifts_scalars=True)
def addcdiv(out: Out, x: Array, a: Array, b: Array, value: ArrayLike) -> Array:
    return add(out, x, div(out, a, b), value)


@translates("pow")
def power(out: Out, base: ArrayLike, exponent: ArrayLike) -> Array:
    if isinstance(exponent, (int, float)) and float(exponent).is_integer():
        return lax.integer_pow(out.cast(base), int(exponent))
    base, exponent = out.cast(base), out.cast(exponent)
    return jnp.power(jnp.where((base == 0) & (exponent == 0), 1, base), exponent)


@translates("round")
def round_(out: Out, x: Array, decimals: int = 0) -> Array:
    return jnp.round(x, decimals)


def magnitude(x: Array) -> Array:
    """|x|, with every derivative zero at zero."""
    if jnp.iscomplexobj(x):
        return jnp.where(x == 0, 0, jnp.abs(jnp.where(x == 0, 1, x)))
    return x * jnp.sign(x)


@translates("abs")
def absolute(out: Out, x: Array) -> Array:
    return magnitude(x)


@translates("sgn")
def sgn(out: Out, x: Array) -> Array:
    return jnp.where(x == 0, 0, x / jnp.abs(jnp.where(x == 0, 1, x))) if jnp.iscomplexobj(x) else jnp.sign(x)


@translates("maximum")
def maximum(out: Out, x: Array, y: Array) -> Array:
    return jnp.maximum(out.cast(x), out.cast(y))


@translates("minimum")
def minimum(out: Out, x: Array, y: Array) -> Array:
    return jnp.minimum(out.cast(x), out.cast(y))


_SHARES_TIES = torch.__version__ >= "2.14"
"""Whether `fmax`, `fmin` and `clamp` give each tensor half of a tie's gradient, and not the first all."""


def _sharing_ties(x: Array, other: Array) -> Array:
    return jnp.where(x == other, x / 2 + other / 2, x) if _SHARES_TIES else x


@translates("fmax")
def fmax(out: Out, x: Array, y: Array) -> Array:
    return where(out, (x >= y) | jnp.isnan(y), _sharing_ties(x, y), y)


@translates("fmin")
def fmin(out: Out, x: Array, y: Array) -> Array:
    return where(out, (x <= y) | jnp.isnan(y), _sharing_ties(x, y), y)


@translates("copysign")
def copysign(out: Out, x: Array, sign: ArrayLike) -> Array:
    return magnitude(out.cast(x)) * jnp.where(jnp.signbit(out.cast(sign)), -1, 1)


def _bounded(out: Out, x: Array, bound: ArrayLike, beyond: Callable[[Array, Array], Array]) -> Array:
    if isinstance(bound, int | float) and _SHARES_TIES:  # a number takes the whole tie
        x = jnp.where(x == bound, bound, x)
    bound = out.cast(bound)
    x = _sharing_ties(out.cast(x), bound)
    return jnp.where(beyond(x, bound) | jnp.isnan(bound), bound, x)


@translates("clamp_min")
def clamp_min(out: Out, x: Array, low: ArrayLike) -> Array:
    return _bounded(out, x, low, jnp.less)


@translates("clamp_max")
def clamp_max(out: Out, x: Array, high: ArrayLike) -> Array:
    return _bounded(out, x, high, jnp.greater)


@translates("clamp")
def clamp(out: Out, x: Array, low: ArrayLike | None, high: ArrayLike | None) -> Array:
    x = x if low is None else clamp_min(out, x, low)
    return x if high is None else clamp_max(out, x, high)


@translates("where")
def where(out: Out, condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(condition, out.cast(x), out.cast(y))


@translates("masked_fill")
def masked_fill(out: Out, x: Array, mask: Array, value: ArrayLike) -> Array:
    return jnp.where(mask, out.cast(value), x)


@translates("nan_to_num")
def nan_to_num(out: Out, x: Array, nan: float | None, high: float | None, low: float | None) -> Array:
    largest = torch.finfo(out.torch_dtype).max
    high, low = largest if high is None else high, -largest if low is None else low
    return jnp.nan_to_num(x, nan=nan or 0.0, posinf=high, neginf=low)
