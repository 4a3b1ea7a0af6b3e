"""Indexing, scattering and embeddings."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import lax
from torch import Tensor

from purepen._bridge.torch_to_jax.translations.table import Array, Out, along, translates

Indices = tuple[Array | None, ...]


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _masks_to_positions(x: Tensor, indices: list[Tensor | None], *rest: Any) -> list[Any]:
    """JAX needs to know how many elements a mask selects."""
    nested = [i.nonzero().unbind(1) if i is not None and _is_mask(i) else [i] for i in indices]
    return [x, [index for group in nested for index in group], *rest]


def _key(indices: Indices) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@translates("index", "_unsafe_index", prepare=_masks_to_positions)
def index(out: Out, x: Array, indices: Indices) -> Array:
    return x[_key(indices)]


def _keep_filling_mask(
    x: Tensor, indices: list[Any], values: Tensor, accumulate: bool, *_: object
) -> list[Any]:
    """Filling with one number stays the same program however many elements the mask selects."""
    if values.numel() == 1 and _is_mask(indices[-1]) and all(index is None for index in indices[:-1]):
        return [x, indices, values, accumulate]
    return _masks_to_positions(x, indices, values, accumulate)


@translates("index_put", "_index_put_impl", prepare=_keep_filling_mask)
def index_put(out: Out, x: Array, indices: Indices, values: Array, accumulate: bool) -> Array:
    last, values = indices[-1], out.cast(values)
    if last is not None and last.dtype in (jnp.bool, jnp.uint8):
        mask = jnp.expand_dims(last, range(last.ndim, x.ndim - len(indices) + 1))
        return jnp.where(mask, values.reshape(()) + (x if accumulate else 0), x)
    target = x.at[_key(indices)]
    return target.add(values) if accumulate else target.set(values)


@translates("masked_select")
def masked_select(out: Out, x: Array, mask: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    return x.ravel()[jnp.flatnonzero(mask, size=out.shape[0])]


@translates("masked_scatter")
def masked_scatter(out: Out, x: Array, mask: Array, source: Array) -> Array:
    mask = jnp.broadcast_to(mask, out.shape)
    taken = jnp.append(out.cast(0), source)[jnp.cumsum(mask)]
    return jnp.where(mask, taken.reshape(out.shape), x)


@translates("index_select")
def index_select(out: Out, x: Array, dim: int, positions: Array) -> Array:
    return jnp.take(jnp.atleast_1d(x), positions, dim).reshape(out.shape)


def _element_key(dim: int, positions: Array) -> tuple[Array, ...]:
    """The index for a gather or scatter, whose `positions` may be smaller than the data along any axis."""
    key = [along(jnp.arange(size), axis, positions.ndim) for axis, size in enumerate(positions.shape)]
    if key:
        key[dim] = positions
    return tuple(key)


def _leading(source: Any, positions: Array) -> Any:
    return source[tuple(map(slice, positions.shape))] if jnp.ndim(source) else source


@translates("gather")
def gather(out: Out, x: Array, dim: int, positions: Array, *_: object) -> Array:
    return x[_element_key(dim, positions)]


@translates("scatter.src", "scatter.value")
def scatter(out: Out, x: Array, dim: int, positions: Array, source: Any) -> Array:
    return x.at[_element_key(dim, positions)].set(_leading(source, positions))


@translates("scatter_add")
def scatter_add(out: Out, x: Array, dim: int, positions: Array, source: Array) -> Array:
    return x.at[_element_key(dim, positions)].add(_leading(source, positions))


def _unless_product(*args: Any) -> list[Any] | None:
    """JAX cannot differentiate a scattered product whose indices may repeat."""
    return None if args[4] == "prod" else list(args)


@translates("scatter_reduce", prepare=_unless_product)
def scatter_reduce(out: Out, x: Array, dim: int, positions: Array, source: Array, *options: Any) -> Array:
    reduction, include_self = options
    key, source = _element_key(dim, positions), _leading(source, positions)
    counts = jnp.zeros_like(x).at[key].add(1)
    if not include_self:
        x = jnp.where(counts > 0, {"amax": -jnp.inf, "amin": jnp.inf}.get(reduction, 0), x)
    if reduction in ("amax", "amin"):
        return x.at[key].max(source) if reduction == "amax" else x.at[key].min(source)
    total = x.at[key].add(source)
    return total / jnp.maximum(counts + include_self, 1) if reduction == "mean" else total


@translates("embedding")
def embedding(out: Out, weight: Array, rows: Array, padding_row: int, *_: object) -> Array:
    vectors = weight[rows]
    return jnp.where((rows == padding_row)[..., None], lax.stop_gradient(vectors), vectors)


_SUM, _MEAN, _MAX = range(3)


@translates("_embedding_bag", "_embedding_bag_forward_only", recorded=3)
def embedding_bag(out: Out, weight: Array, rows: Array, offsets: Array, *options: Any) -> Array:
    _, mode, _, row_weights, _, padding_row = options
    bags = jnp.searchsorted(offsets, jnp.arange(len(rows)), side="right") - 1
    used = rows != padding_row
    counts = jnp.zeros(out.shape[0], out.dtype).at[bags].add(out.cast(used), mode="drop")[:, None]
    if mode == _MAX:
        return jnp.where(counts > 0, jnp.take_along_axis(weight, out.recorded, 0, mode="clip"), 0)
    vectors = weight[rows] if row_weights is None else weight[rows] * row_weights[:, None]
    sums = jnp.zeros(out.shape, out.dtype).at[bags].add(jnp.where(used[:, None], vectors, 0), mode="drop")
    return sums / jnp.maximum(counts, 1) if mode == _MEAN else sums
