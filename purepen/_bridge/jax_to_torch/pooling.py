"""Max and min pooling whose derivatives keep float64. On a GPU, JAX rounds the second to 32 bits."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purepen._jax import jaxprs
from purepen._jax.jaxprs import Equation

_POOLS = ("reduce_window_max", "reduce_window_min")
_GATHER, _SCATTER = "select_and_gather_add", "select_and_scatter_add"


def is_pooling(equation: Equation) -> bool:
    """Whether the equation is a max or min pooling of floats, or the derivative of one."""
    return equation.primitive.name in (*_POOLS, _GATHER, _SCATTER) and jaxprs.is_inexact(equation.outvars[0])


def exactly(equation: Equation, operands: Sequence[Array]) -> Array:
    """The equation's result. A pooling keeps its primitive, which is all that torch's side reads."""
    if equation.primitive.name in _POOLS:
        pool = jax.custom_jvp(lambda x: jaxprs.bind(equation, x)[0])
        pool.defjvp(lambda xs, tangents: (pool(*xs), _chosen(equation, *xs, *tangents)))
        return pool(*operands)
    linear, x = operands
    gather = functools.partial(_chosen, equation, x)
    return (
        gather(linear) if equation.primitive.name == _GATHER else jax.linear_transpose(gather, x)(linear)[0]
    )


def _chosen(equation: Equation, x: Array, tangent: Array) -> Array:
    """The tangent of each window's extreme. Of equal elements, JAX takes the first."""
    params, ones = equation.params, (1,) * x.ndim
    is_max = equation.primitive.name == _POOLS[0] or params.get("select_prim") is jax.lax.ge_p
    gaps = zip(params["padding"], params.get("base_dilation", ones), strict=True)
    padding = [(*ends, step - 1) for ends, step in gaps]
    x = jax.lax.pad(jax.lax.stop_gradient(x if is_max else -x), np.array(-np.inf, x.dtype), padding)
    tangent = jax.lax.pad(tangent, np.zeros((), tangent.dtype), padding)
    windows = params["window_dimensions"], params["window_strides"], params.get("window_dilation", ones)
    for axis, (size, stride, step) in reversed(list(enumerate(zip(*windows, strict=True)))):
        if size > 1 or stride > 1:
            taps = np.arange(0, x.shape[axis] - (size - 1) * step, stride)[:, None] + step * np.arange(size)
            x, tangent = jnp.take(x, taps, axis), jnp.take(tangent, taps, axis)
            first = x.argmax(axis + 1, keepdims=True)
            x, tangent = x.max(axis + 1), jnp.take_along_axis(tangent, first, axis + 1).squeeze(axis + 1)
    return tangent
