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

from purepen._bridge.torch_to_jax.translations.table import Array, Ints, Out, along, per_axis, translates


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


def _taps_along(
    x: Array, axis: int, count: int, kernel: int, stride: int, padding: int, dilation: int
) -> Array:
    """Moves the window's taps along one axis to the front of the last axis.

    The axis is cut into blocks of one stride, since the derivative of a strided slice is slow.
    """
    blocks = count + (kernel - 1) * dilation // stride
    config = [(0, 0, 0)] * x.ndim
    config[axis] = (padding, blocks * stride - padding - x.shape[axis], 0)
    x = lax.pad(x, jnp.zeros((), x.dtype), config)
    x = jnp.moveaxis(x.reshape(*x.shape[:axis], blocks, stride, *x.shape[axis + 1 :]), axis + 1, -2)
    taps = []
    for block, group in itertools.groupby(range(0, kernel * dilation, dilation), lambda tap: tap // stride):
        phases = [tap % stride for tap in group]
        shifted = lax.slice_in_dim(x, block, block + count, axis=axis)
        taps.append(lax.slice_in_dim(shifted, phases[0], phases[-1] + 1, dilation, x.ndim - 2))
    return lax.collapse(jnp.concatenate(taps, -2), x.ndim - 2)


def _patches(x: Array, window: Window, positions: Ints) -> Array:
    """(batch, *space, channels) to (batch, *positions, taps, channels)."""
    channels = x.shape[-1]
    for axis, sizes in reversed(list(enumerate(zip(positions, *window, strict=True), 1))):
        x = _taps_along(x, axis, *sizes)
    return x.reshape(*x.shape[:-1], math.prod(window.kernel), channels)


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
