"""Reductions, scans and order statistics. Where one element is chosen, it is the one torch chose."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from purepen._bridge.torch_to_jax.translations.arithmetic import magnitude
from purepen._bridge.torch_to_jax.translations.table import Array, Ints, Out, translates

Dims = Ints | int | None


def _axes(x: Array, dims: Dims) -> Ints:
    """ATen reduces every axis when given none."""
    if dims is None or dims == () or x.ndim == 0:
        return tuple(range(x.ndim))
    return (dims,) if isinstance(dims, int) else dims


def _dims(rest: tuple[Any, ...]) -> Dims:
    """The axes, from the arguments of an overload that may start with a dtype instead."""
    return rest[0] if rest and isinstance(rest[0], (int, tuple)) else None


@translates("sum")
def sum_(out: Out, x: Array, *rest: Any) -> Array:
    return out.cast(x).sum(_axes(x, _dims(rest))).reshape(out.shape)


@translates("mean")
def mean(out: Out, x: Array, *rest: Any) -> Array:
    return out.cast(x).mean(_axes(x, _dims(rest))).reshape(out.shape)


@translates("prod")
def prod(out: Out, x: Array, *rest: Any) -> Array:
    return out.cast(x).prod(_axes(x, _dims(rest))).reshape(out.shape)


@translates("amax", "max.default")
def amax(out: Out, x: Array, *rest: Any) -> Array:
    return x.max(_axes(x, _dims(rest))).reshape(out.shape)


@translates("amin", "min.default")
def amin(out: Out, x: Array, *rest: Any) -> Array:
    return x.min(_axes(x, _dims(rest))).reshape(out.shape)


@translates("median.default")
def median(out: Out, x: Array) -> Array:
    value = jnp.sort(lax.stop_gradient(x).ravel())[(x.size - 1) // 2]
    return x.mean(where=(x == value) | jnp.isnan(x))


@translates("logsumexp")
def logsumexp(out: Out, x: Array, dims: Dims, *_: object) -> Array:
    return jax.nn.logsumexp(x, _axes(x, dims)).reshape(out.shape)


def _root(total: Array, p: float) -> Array:
    """The p-th root, with every derivative zero at zero."""
    safe = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0, jnp.sqrt(safe) if p == 2 else safe ** (1 / p))


def _square(x: Array) -> Array:
    return (x * x.conj()).real


def norm(x: Array, p: float, axes: Ints) -> Array:
    if p == 2:
        return _root(_square(x).sum(axes), 2)
    size = magnitude(x)
    if p == 0:
        return (size != 0).sum(axes).astype(size.dtype)
    if math.isinf(p):
        return size.max(axes) if p > 0 else size.min(axes)
    powers = jnp.where(size == 0, 0 if p > 0 else jnp.inf, jnp.where(size == 0, 1, size) ** p)
    return _root(powers.sum(axes), p)


@translates("linalg_vector_norm", "norm")
def vector_norm(out: Out, x: Array, p: float | None, *rest: Any) -> Array:
    x = x if jnp.iscomplexobj(x) else out.cast(x)
    return norm(x, 2 if p is None else p, _axes(x, _dims(rest))).reshape(out.shape)


@translates("var_mean.correction")
def var_mean(out: Out, x: Array, dims: Dims, correction: float | None, *_: object) -> tuple[Array, Array]:
    axes = _axes(x, dims)
    centre = x.mean(axes, keepdims=True)
    freedom = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return (_square(x - centre).sum(axes) / max(freedom, 0)).reshape(out.shape), centre.reshape(out.shape)


@translates("std_mean.correction")
def std_mean(out: Out, x: Array, *rest: Any) -> tuple[Array, Array]:
    variance, centre = var_mean(out, x, *rest)
    return _root(variance, 2), centre


@translates("var.correction")
def var(out: Out, x: Array, *rest: Any) -> Array:
    return var_mean(out, x, *rest)[0]


@translates("std.correction")
def std(out: Out, x: Array, *rest: Any) -> Array:
    return std_mean(out, x, *rest)[0]


@translates("cumsum")
def cumsum(out: Out, x: Array, dim: int, *_: object) -> Array:
    return jnp.cumsum(jnp.atleast_1d(out.cast(x)), dim).reshape(out.shape)


@translates("cumprod")
def cumprod(out: Out, x: Array, dim: int, *_: object) -> Array:
    return jnp.cumprod(jnp.atleast_1d(out.cast(x)), dim).reshape(out.shape)


@translates("logcumsumexp")
def logcumsumexp(out: Out, x: Array, dim: int) -> Array:
    return lax.cumlogsumexp(x, dim % x.ndim) if x.ndim else x


@translates("max.dim", "min.dim", "median.dim", "mode", "sort.default", "cummax", "cummin", recorded=1)
def chosen(out: Out, x: Array, dim: int, *_: object) -> Array:
    if x.ndim == 0:
        return x
    indices = out.recorded if out.recorded.ndim == x.ndim else jnp.expand_dims(out.recorded, dim)
    return jnp.take_along_axis(x, indices, dim, mode="promise_in_bounds").reshape(out.shape)


@translates("topk", "kthvalue", "sort.stable", recorded=1)
def chosen_with_option(out: Out, x: Array, option: Any, dim: int, *_: object) -> Array:
    return chosen(out, x, dim)
