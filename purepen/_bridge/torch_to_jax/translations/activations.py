"""Activations and dropout, with torch's derivatives at the kinks. Each lets a NaN through."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from torch import Tensor

from purepen._bridge.torch_to_jax.translations.table import Array, Out, translates


@translates("relu")
def relu(out: Out, x: Array) -> Array:
    return jnp.where(x <= 0, 0, x)


@translates("threshold")
def threshold(out: Out, x: Array, limit: float, value: float) -> Array:
    return jnp.where(x <= limit, value, x)


@translates("leaky_relu", "_prelu_kernel")
def leaky_relu(out: Out, x: Array, slope: Any) -> Array:
    return x * jnp.where(x > 0, out.cast(1), out.cast(slope))


def _drawn_slopes(x: Tensor, noise: Tensor, low: float, high: float, training: bool, _: Any) -> list[Any]:
    return [x, noise.clone() if training else None, (low + high) / 2]


@translates("rrelu_with_noise", prepare=_drawn_slopes)
def rrelu(out: Out, x: Array, slopes: Array | None, mean_slope: float) -> Array:
    return leaky_relu(out, x, mean_slope) if slopes is None else x * slopes


@translates("native_dropout", recorded=1)
def dropout(out: Out, x: Array, p: float, train: bool | None) -> Array:
    return x if train is False else x * out.recorded * (0.0 if p == 1 else 1 / (1 - p))


@translates("hardtanh")
def hardtanh(out: Out, x: Array, low: float, high: float) -> Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


@translates("hardsigmoid")
def hardsigmoid(out: Out, x: Array) -> Array:
    """Hardsigmoid with the slope of torch's kernel, which in any dtype is the float32 nearest to 1/6."""
    fixed = lax.stop_gradient(clamped := hardtanh(out, x, -3, 3))
    return (fixed + 3) / 6 + (clamped - fixed) * 0.1666666716337204


@translates("hardswish")
def hardswish(out: Out, x: Array) -> Array:
    return x * (hardtanh(out, x, -3, 3) + 3) / 6


@translates("hardshrink")
def hardshrink(out: Out, x: Array, limit: float) -> Array:
    return jnp.where(jnp.abs(x) <= limit, 0, x)


@translates("softshrink")
def softshrink(out: Out, x: Array, limit: float) -> Array:
    return jnp.where(jnp.abs(x) <= limit, 0, x - limit * jnp.sign(x))


@translates("elu")
def elu(out: Out, x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    # At zero torch takes the slope from the left and the curvature from the right.
    left = jnp.where(x == 0, input_scale * x, jnp.expm1(input_scale * jnp.where(x > 0, 0, x)))
    return scale * jnp.where(x > 0, x, alpha * left)


@translates("celu")
def celu(out: Out, x: Array, alpha: float) -> Array:
    return elu(out, x, alpha, 1, 1 / alpha)


@translates("sigmoid")
def sigmoid(out: Out, x: Array) -> Array:
    return lax.logistic(x)


@translates("silu")
def silu(out: Out, x: Array) -> Array:
    return x * lax.logistic(x)


@translates("gelu")
def gelu(out: Out, x: Array, approximate: str) -> Array:
    return jax.nn.gelu(x, approximate=approximate == "tanh")


@translates("glu")
def glu(out: Out, x: Array, dim: int) -> Array:
    return jax.nn.glu(x, dim)


@translates("softplus")
def softplus(out: Out, x: Array, beta: float, limit: float) -> Array:
    return jnp.where(beta * x > limit, x, jax.nn.softplus(beta * x) / beta)


@translates("mish")
def mish(out: Out, x: Array) -> Array:
    return x * jnp.tanh(jax.nn.softplus(x))


@translates("log_sigmoid_forward")
def log_sigmoid(out: Out, x: Array) -> Array:
    return jax.nn.log_sigmoid(x)


@translates("_softmax")
def softmax(out: Out, x: Array, dim: int, *_: object) -> Array:
    return jax.nn.softmax(out.cast(x), dim if x.ndim else None)


@translates("_log_softmax")
def log_softmax(out: Out, x: Array, dim: int, *_: object) -> Array:
    return jax.nn.log_softmax(out.cast(x), dim if x.ndim else None)


@translates("_safe_softmax")
def safe_softmax(out: Out, x: Array, dim: int, *_: object) -> Array:
    """Zero for a row that is masked throughout."""
    masked = jnp.all(x == -jnp.inf, dim, keepdims=True)
    return jnp.where(masked, 0, softmax(out, jnp.where(masked, 0, x), dim))
