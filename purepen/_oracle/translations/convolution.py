"""Convolutions, and the patch extraction that they share with `unfold` and `fold`.

XLA's CPU convolutions are many times slower than its matrix products once differentiated twice, so on a
CPU a convolution is its patches times its weights.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from purepen._oracle.translations.table import Array, Ints, Out, along, per_axis, translates


class Window(NamedTuple):
    kernel: Ints
    stride: Ints
    padding: Ints
    dilation: Ints

    def positions(self, sizes: Ints) -> Ints:
        """How many times the window fits along each axis."""
        return tuple(
            (n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(sizes, *self, strict=True)
        )


def _patches(x: Array, window: Window, positions: Ints) -> Array:
    """(batch, *space, channels) to (batch, *positions, taps, channels)."""
    x = jnp.pad(x, [(0, 0), *((p, p) for p in window.padding), (0, 0)])
    taps = []
    for tap in itertools.product(*map(range, window.kernel)):
        start = [t * d for t, d in zip(tap, window.dilation, strict=True)]
        end = [a + (n - 1) * s + 1 for a, n, s in zip(start, positions, window.stride, strict=True)]
        taps.append(lax.slice(x, (0, *start, 0), (len(x), *end, x.shape[-1]), (1, *window.stride, 1)))
    return jnp.stack(taps, -2)


def _by_patches(x: Array, weight: Array, window: Window, groups: int, positions: Ints) -> Array:
    patches = _patches(jnp.moveaxis(x, 1, -1), window, positions)
    taps, inner = math.prod(window.kernel), weight.shape[1]
    if groups == 1:
        y = patches.reshape(-1, taps * inner) @ weight.reshape(-1, inner, taps).T.reshape(taps * inner, -1)
    else:
        patches = patches.reshape(-1, taps, groups, inner)
        y = jnp.einsum("ntgi,goit->ngo", patches, weight.reshape(groups, -1, inner, taps))
    return jnp.moveaxis(y.reshape(len(x), *positions, len(weight)), -1, 1)


def _by_lax(x: Array, weight: Array, window: Window, groups: int, positions: Ints) -> Array:
    padding = [(p, p) for p in window.padding]
    y = lax.conv_general_dilated(x, weight, window.stride, padding, None, window.dilation, None, groups)
    return lax.slice(y, (0,) * y.ndim, (*y.shape[:2], *positions))


def _adjoint(linear: Any, out: Out, y: Array) -> Array:
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(out.shape, out.dtype))(out.cast(y))[0]


@translates("convolution")
def convolution(out: Out, x: Array, weight: Array, bias: Array | None, *options: Any) -> Array:
    stride, padding, dilation, transposed, _, groups = options
    window = Window(weight.shape[2:], *(per_axis(each, x.ndim - 2) for each in (stride, padding, dilation)))
    convolve = _by_patches if out.device == "cpu" else _by_lax
    if transposed:
        y = _adjoint(lambda image: convolve(image, weight, window, groups, x.shape[2:]), out, x)
    else:
        y = convolve(x, weight, window, groups, out.shape[2:])
    return y if bias is None else y + along(bias, 1, y.ndim)


@translates("im2col")
def im2col(out: Out, x: Array, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Array:
    window = Window(*(per_axis(each, 2) for each in (kernel, stride, padding, dilation)))
    images = jnp.moveaxis(x.reshape(-1, *x.shape[-3:]), 1, -1)
    patches = _patches(images, window, window.positions(x.shape[-2:]))
    return patches.transpose(0, 4, 3, 1, 2).reshape(out.shape)


@translates("col2im")
def col2im(out: Out, columns: Array, size: Ints, *window: Ints) -> Array:
    return _adjoint(lambda image: im2col(out._replace(shape=columns.shape), image, *window), out, columns)
