"""Ops that move or copy elements without changing them."""

from itertools import accumulate

import jax.numpy as jnp
from jax import lax

from purepen._bridge.torch_to_jax.translations.table import Array, Ints, Out, translates


@translates("alias", "detach", "clone")
def identity(out: Out, x: Array, *_: object) -> Array:
    return x


@translates("view.default", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze")
def reshape(out: Out, x: Array, *_: object) -> Array:
    return x.reshape(out.shape)


@translates("expand", "_to_copy")
def broadcast(out: Out, x: Array, *_: object) -> Array:
    return jnp.broadcast_to(x if jnp.issubdtype(out.dtype, jnp.complexfloating) else x.real, out.shape)


@translates("copy", "fill.Tensor", prepare=lambda destination, source, *_: [source])
def copy(out: Out, source: Array) -> Array:
    return broadcast(out, source)


@translates("permute")
def permute(out: Out, x: Array, dims: Ints) -> Array:
    return jnp.transpose(x, dims)


@translates("transpose", "t")
def transpose(out: Out, x: Array, first: int = 0, second: int = -1) -> Array:
    return jnp.swapaxes(x, first, second) if x.ndim else x


@translates("select")
def select(out: Out, x: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


@translates("slice")
def slice_(out: Out, x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


@translates("slice_scatter")
def slice_scatter(out: Out, x: Array, source: Array, dim: int, *bounds: int | None) -> Array:
    return x.at[(*[slice(None)] * (dim % x.ndim), slice(*bounds))].set(out.cast(source))


@translates("split", "unsafe_split")
def split(out: Out, x: Array, size: int, dim: int) -> list[Array]:
    return jnp.split(x, list(range(size, x.shape[dim], max(size, 1))), dim)


@translates("split_with_sizes", "unsafe_split_with_sizes")
def split_with_sizes(out: Out, x: Array, sizes: Ints, dim: int) -> list[Array]:
    return jnp.split(x, list(accumulate(sizes[:-1])), dim)


@translates("unbind")
def unbind(out: Out, x: Array, dim: int) -> tuple[Array, ...]:
    return jnp.unstack(x, axis=dim)


@translates("cat")
def cat(out: Out, parts: tuple[Array, ...], dim: int) -> Array:
    # torch skips an empty vector whatever the rank of the rest.
    return jnp.concatenate([out.cast(part) for part in parts if part.ndim == len(out.shape)], dim)


@translates("stack")
def stack(out: Out, parts: tuple[Array, ...], dim: int) -> Array:
    return jnp.stack([out.cast(part) for part in parts], dim)


@translates("repeat")
def repeat(out: Out, x: Array, repeats: Ints) -> Array:
    return jnp.tile(x, repeats)


@translates("flip")
def flip(out: Out, x: Array, dims: Ints) -> Array:
    return jnp.flip(x, dims)


@translates("roll")
def roll(out: Out, x: Array, shifts: Ints, dims: Ints) -> Array:
    return jnp.roll(x, shifts, dims or None)


@translates("diagonal")
def diagonal(out: Out, x: Array, offset: int, first: int, second: int) -> Array:
    return jnp.diagonal(x, offset, first, second)


@translates("tril")
def tril(out: Out, x: Array, offset: int) -> Array:
    return jnp.tril(x, offset)


@translates("triu")
def triu(out: Out, x: Array, offset: int) -> Array:
    return jnp.triu(x, offset)


@translates("unfold")
def unfold(out: Out, x: Array, dim: int, size: int, step: int) -> Array:
    if x.ndim == 0:
        return x.reshape(out.shape)
    dim %= x.ndim
    windows = step * jnp.arange(out.shape[dim])[:, None] + jnp.arange(size)
    return jnp.moveaxis(jnp.take(x, windows, dim, mode="clip"), dim + 1, -1)


@translates("pixel_shuffle")
def pixel_shuffle(out: Out, x: Array, factor: int) -> Array:
    blocks = x.reshape(-1, factor, factor, *x.shape[-2:])
    return blocks.transpose(0, 3, 1, 4, 2).reshape(out.shape)


@translates("pixel_unshuffle")
def pixel_unshuffle(out: Out, x: Array, factor: int) -> Array:
    blocks = x.reshape(-1, out.shape[-2], factor, out.shape[-1], factor)
    return blocks.transpose(0, 2, 4, 1, 3).reshape(out.shape)
