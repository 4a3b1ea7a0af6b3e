"""Pooling. A maximum is the element that torch chose; an average is taken one axis at a time."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from purepen._bridge.torch_to_jax.translations.resizing import resample
from purepen._bridge.torch_to_jax.translations.table import Array, Ints, Out, along, per_axis, translates


def _flatten(x: Array, rank: int) -> Array:
    return x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:]))


def max_pool(rank: int, out: Out, x: Array, *_: object) -> Array:
    indices = _flatten(out.recorded, rank)
    return jnp.take_along_axis(_flatten(x, rank), indices, -1, mode="promise_in_bounds").reshape(out.shape)


def _window_sums(x: Array, axis: int, count: int, kernel: int, stride: int, padding: int) -> Array:
    config = [(0, 0, 0)] * x.ndim
    config[axis] = (padding, (count - 1) * stride + kernel - padding - x.shape[axis], 0)
    x = lax.pad(x, jnp.zeros((), x.dtype), config)
    if kernel == stride:
        return x.reshape(*x.shape[:axis], count, kernel, *x.shape[axis + 1 :]).sum(axis + 1)
    taps = [lax.slice_in_dim(x, tap, tap + (count - 1) * stride + 1, stride, axis) for tap in range(kernel)]
    return sum(taps[1:], taps[0])


def avg_pool(
    rank: int, out: Out, x: Array, kernel: Ints, stride: Ints, padding: Ints, *options: Any
) -> Array:
    _, count_padding, divisor = options
    windows = zip(*(per_axis(each, rank) for each in (kernel, stride or kernel, padding)), strict=True)
    counts = np.ones(())
    for axis, (k, s, p) in enumerate(windows, x.ndim - rank):
        starts, margin = np.arange(out.shape[axis]) * s - p, p if count_padding else 0
        sizes = np.minimum(starts + k, x.shape[axis] + margin) - np.maximum(starts, -margin)
        counts = counts * along(sizes, axis, x.ndim)
        x = _window_sums(x, axis, out.shape[axis], k, s, p)
    return x / out.cast(divisor or counts)


@translates("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(out: Out, x: Array, *_: object) -> Array:
    for axis, (size, count) in enumerate(zip(x.shape, out.shape, strict=True)):
        if size % count == 0:
            x = _window_sums(x, axis, count, size // count, size // count, 0) / (size // count)
        else:
            cells, sources = np.arange(count)[:, None], np.arange(size)
            inside = (sources >= cells * size // count) & (sources < -(-(cells + 1) * size // count))
            x = resample(x, axis, inside / inside.sum(1, keepdims=True))
    return x


for _rank in (2, 3):
    translates(f"avg_pool{_rank}d")(partial(avg_pool, _rank))
    translates(
        f"max_pool{_rank}d_with_indices",
        f"adaptive_max_pool{_rank}d",
        f"fractional_max_pool{_rank}d",
        recorded=1,
    )(partial(max_pool, _rank))
