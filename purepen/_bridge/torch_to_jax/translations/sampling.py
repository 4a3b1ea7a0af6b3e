"""`grid_sample` and `affine_grid`."""

import math

import jax.numpy as jnp
import numpy as np

from purepen._bridge.torch_to_jax.translations.activations import hardtanh
from purepen._bridge.torch_to_jax.translations.resizing import cubic_far, cubic_near
from purepen._bridge.torch_to_jax.translations.table import Array, Ints, Out, translates

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _confine(out: Out, position: Array, size: int, padding: int, align_corners: bool) -> Array:
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION and size > 1:
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        distance = jnp.where(position < low, low - position, position - low)
        rest = distance % span
        position = low + jnp.where((distance // span) % 2 == 0, rest, span - rest)
    return hardtanh(out, position, 0, size - 1)


def _taps(out: Out, grid: Array, size: int, mode: int, padding: int, align: bool) -> tuple[Array, Array]:
    """The pixels that each point reads along one axis, and their weights, on a new last axis."""
    position = (grid + 1) / 2 * (size - 1) if align else ((grid + 1) * size - 1) / 2
    if mode != _CUBIC:
        position = _confine(out, position, size, padding, align)
    first = jnp.floor(position)
    t = position - first
    if mode == _NEAREST:
        pixels, weights = jnp.round(position)[..., None], jnp.ones_like(t)[..., None]
    elif mode == _LINEAR:
        pixels, weights = jnp.stack([first, first + 1], -1), jnp.stack([1 - t, t], -1)
    else:
        pixels = _confine(out, first[..., None] + out.cast(np.arange(-1, 3)), size, padding, align)
        near, far = (
            cubic_near(jnp.stack([t, 1 - t], -1), -0.75),
            cubic_far(jnp.stack([t + 1, 2 - t], -1), -0.75),
        )
        weights = jnp.concatenate([far[..., :1], near, far[..., 1:]], -1)
    return pixels.clip(0, size - 1).astype(int), jnp.where((pixels >= 0) & (pixels < size), weights, 0)


@translates("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(out: Out, x: Array, grid: Array, mode: int, padding: int, align_corners: bool) -> Array:
    points = grid.reshape(len(grid), -1, grid.shape[-1])
    pixels, weights = jnp.zeros((*points.shape[:2], 1), int), jnp.ones((*points.shape[:2], 1), out.dtype)
    for axis, size in enumerate(x.shape[2:]):
        pixel, weight = _taps(out, points[..., -1 - axis], size, mode, padding, align_corners)
        pixels = (pixels[..., None] * size + pixel[..., None, :]).reshape(*points.shape[:2], -1)
        weights = (weights[..., None] * weight[..., None, :]).reshape(pixels.shape)
    flat = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    values = jnp.take_along_axis(flat, pixels.reshape(len(x), 1, -1), -1, mode="clip")
    return (values.reshape(*x.shape[:2], *pixels.shape[1:]) * weights[:, None]).sum(-1).reshape(out.shape)


@translates("cudnn_grid_sampler")
def cudnn_grid_sample(out: Out, x: Array, grid: Array) -> Array:
    return grid_sample(out, x, grid, _LINEAR, _ZEROS, True)


@translates("affine_grid_generator")
def affine_grid(out: Out, theta: Array, size: Ints, align_corners: bool) -> Array:
    axes = [(2 * np.arange(n) + 1 - n) / max(n - 1 if align_corners else n, 1) for n in size[2:]]
    base = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(size[2:])], -1)
    return jnp.einsum("...j,nij->n...i", out.cast(base), theta)
