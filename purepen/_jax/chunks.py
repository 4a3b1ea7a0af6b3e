"""Map a function over a batch in chunks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from purepen._pieces import by_sample, rejoined


def in_chunks(fn: Callable[[Any], Any], arrays: Any, samples: int, size: int | None) -> Any:
    """`fn(arrays)`, for per-sample arrays and results. A gradient recomputes each chunk, storing none."""
    if size is None or size >= samples:
        return fn(arrays)
    fn, whole = jax.checkpoint(fn), samples // size

    def boundary(array: jax.Array) -> int:
        return array.shape[0] // samples * whole * size

    stacked = jax.tree.map(lambda array: by_sample(array[: boundary(array)], whole), arrays)
    results = jax.tree.map(rejoined, jax.lax.map(fn, stacked))
    if samples % size == 0:
        return results
    rest = fn(jax.tree.map(lambda array: array[boundary(array) :], arrays))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), results, rest)
