"""Resizing, one axis at a time, with weights worked out from the sizes alone."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from purepen._bridge.torch_to_jax.translations.table import Array, Ints, Out, along, translates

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


@lru_cache(maxsize=256)
def _copied_pixels(op: str, like: tuple[Any, ...], sizes: Ints, scales: tuple[Any, ...]) -> tuple[Ints, ...]:
    """Asks torch, along each axis: how it rounds depends on the dtype and on the kernel that it picks."""
    shape, strides, dtype, device = like
    probe = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    sources = []
    for axis in range(2, len(shape)):
        probe.copy_(along(torch.arange(shape[axis]), axis, len(shape)))
        resized = getattr(torch.ops.aten, op).default(probe, sizes, *scales)
        sources.append(tuple(resized.movedim(axis, 0).flatten(1)[:, 0].long().tolist()))
    return tuple(sources)


def _with_copied_pixels(op: str, x: Tensor, sizes: list[int], *scales: float | None) -> list[Any]:
    sample = torch.empty_like(x[:1], device="meta")
    like = sample.shape, sample.stride(), torch.promote_types(x.dtype, torch.float32), x.device
    return [x, _copied_pixels(op, like, tuple(sizes), scales)]


def nearest(out: Out, x: Array, pixels: tuple[Ints, ...]) -> Array:
    for axis, sources in enumerate(pixels, 2):
        factor = len(sources) // x.shape[axis]
        if np.array_equal(sources, np.repeat(np.arange(x.shape[axis]), factor)):
            x = jnp.repeat(x, factor, axis)
        else:
            x = jnp.take(x, np.array(sources), axis)
    return x


for _rank in (1, 2, 3):
    for _op in (f"upsample_nearest{_rank}d", f"_upsample_nearest_exact{_rank}d"):
        translates(f"{_op}.default", prepare=partial(_with_copied_pixels, _op))(nearest)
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
