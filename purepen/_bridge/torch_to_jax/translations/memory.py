"""The two steps that the recorder adds to make in-place writes functional. They are not ATen ops."""

import math

import jax.numpy as jnp
from jax import lax

from purepen._bridge.torch_to_jax.program import Layout
from purepen._bridge.torch_to_jax.translations.table import Array, Ints, Out, along, translates


def _dense_order(layout: Layout) -> Ints | None:
    """The axes from outermost to innermost, if the elements fill a stretch of storage exactly."""
    order = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
    expected = 1
    for axis in reversed(order):
        if layout.shape[axis] != 1 and layout.strides[axis] != expected:
            return None
        expected *= layout.shape[axis]
    return tuple(order)


def _positions(layout: Layout) -> Array:
    positions = jnp.full(layout.shape, layout.offset)
    for axis, (size, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
        positions += along(jnp.arange(size) * stride, axis, len(layout.shape))
    return positions


def _end(layout: Layout) -> int:
    return layout.offset + 1 + sum((n - 1) * s for n, s in zip(layout.shape, layout.strides, strict=True))


def _store(storage: Array, layout: Layout, value: Array) -> Array:
    order = _dense_order(layout)
    if order is None:
        return storage.at[_positions(layout)].set(value)
    flat = value.transpose(order).ravel()
    return jnp.concatenate([storage[: layout.offset], flat, storage[layout.offset + flat.size :]])


def _load(storage: Array, layout: Layout) -> Array:
    order = _dense_order(layout)
    if order is None:
        return storage[_positions(layout)]
    flat = storage[layout.offset : layout.offset + math.prod(layout.shape)]
    return jnp.moveaxis(flat.reshape([layout.shape[axis] for axis in order]), range(len(order)), order)


@translates("overlay")
def overlay(out: Out, old: Array, layout: Layout, new: Array, written: Layout) -> Array:
    """The tensor at `layout`, once `old`, after `new` is written to the same storage."""
    if old.size == 0 or new.size == 0:
        return old
    storage = _store(jnp.zeros(max(_end(layout), _end(written)), out.dtype), layout, old)
    return _load(_store(storage, written, new), layout)


@translates("revalue")
def revalue(out: Out, old: Array, new: Array) -> Array:
    """A tensor that was changed behind autograd's back: the new value with the old history."""
    finite = jnp.where(jnp.isfinite(old), old, 0)
    return new + (finite - lax.stop_gradient(finite))
