"""Resizing, one axis at a time, with weights worked out from the sizes alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from purepen._oracle.translations.table import Array, Ints, Out, translates

Weights = NDArray[np.float64]
Kernel = Callable[[Any], Any]


def resample(x: Array, axis: int, weights: Weights) -> Array:
    """Applies a (new size, old size) matrix along one axis."""
    return jnp.moveaxis(jnp.tensordot(x, weights.astype(x.dtype), (axis, 1)), -1, axis)


def triangle(distance: Any) -> Any:
    return np.maximum(1 - abs(distance), 0)


def cubic_near(d: Any, a: float) -> Any:
    """Keys' cubic kernel for distances up to 1."""
    return ((a + 2) * d - (a + 3)) * d * d + 1


def cubic_far(d: Any, a: float) -> Any:
    """Keys' cubic kernel for distances from 1 to 2."""
    return a * (((d - 5) * d + 8) * d - 4)


def _cubic(distance: Any, a: float) -> Any:
    d = abs(distance)
    return np.where(d <= 1, cubic_near(d, a), np.where(d < 2, cubic_far(d, a), 0))


def _step(size: int, count: int, align_corners: bool, scale: float | None) -> float:
    """The distance, in source pixels, between two pixels of the result."""
    if align_corners:
        return (size - 1) / (count - 1) if count > 1 else 0.0
    return 1 / scale if scale else size / count


def _interpolating(
    kernel: Kernel, size: int, count: int, align_corners: bool, scale: float | None
) -> Weights:
    step, cells = _step(size, count, align_corners, scale), np.arange(count)
    centres = step * cells if align_corners else step * (cells + 0.5) - 0.5
    sources = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    weights = np.zeros((count, size))
    np.add.at(weights, (cells[:, None], sources.clip(0, size - 1)), kernel(sources - centres[:, None]))
    return weights


def _linear(size: int, count: int, align_corners: bool, scale: float | None) -> Weights:
    # torch copies an axis that keeps its size, even if the scale factor was not exactly 1.
    return np.eye(size) if size == count else _interpolating(triangle, size, count, align_corners, scale)


def _antialiasing(kernel: Kernel, size: int, count: int, align_corners: bool, scale: float | None) -> Weights:
    if size == count:
        return np.eye(size)
    step = _step(size, count, align_corners, scale)
    weights = kernel((np.arange(size) + 0.5 - step * (np.arange(count)[:, None] + 0.5)) / max(step, 1))
    return weights / weights.sum(1, keepdims=True)


def interpolate(
    weights: Callable[..., Weights],
    out: Out,
    x: Array,
    sizes: Ints,
    align_corners: bool,
    *scales: float | None,
) -> Array:
    for axis, scale in enumerate(scales, 2):
        x = resample(x, axis, weights(x.shape[axis], out.shape[axis], align_corners, scale))
    return x


def nearest(offset: float, out: Out, x: Array, sizes: Ints, *scales: float | None) -> Array:
    for axis, scale in enumerate(scales, 2):
        size, count = x.shape[axis], out.shape[axis]
        # torch rounds the source position to float32.
        step = np.float32(_step(size, count, False, scale))
        sources = np.floor((np.arange(count, dtype=np.float32) + np.float32(offset)) * step)
        sources = np.minimum(sources.astype(int), size - 1)
        if np.array_equal(sources, np.repeat(np.arange(size), count // size)):
            x = jnp.repeat(x, count // size, axis)
        else:
            x = jnp.take(x, sources, axis)
    return x


for _rank in (1, 2, 3):
    translates(f"upsample_nearest{_rank}d.default")(partial(nearest, 0.0))
    translates(f"_upsample_nearest_exact{_rank}d.default")(partial(nearest, 0.5))
translates("upsample_linear1d.default", "upsample_bilinear2d.default", "upsample_trilinear3d.default")(
    partial(interpolate, _linear)
)
translates("upsample_bicubic2d.default")(
    partial(interpolate, partial(_interpolating, partial(_cubic, a=-0.75)))
)
translates("_upsample_bilinear2d_aa.default")(partial(interpolate, partial(_antialiasing, triangle)))
translates("_upsample_bicubic2d_aa.default")(
    partial(interpolate, partial(_antialiasing, partial(_cubic, a=-0.5)))
)
