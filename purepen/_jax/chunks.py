"""Map a function over a batch in chunks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from purepen._core.arrays import Tree
from purepen._core.evaluate import by_sample, rejoined, take
from purepen._jax import arrays as xp


def in_chunks(fn: Callable[[Tree], Tree], arrays: Tree, samples: int, size: int | None) -> Tree:
    """`fn(arrays)`, for per-sample arrays and results. A gradient recomputes each chunk, storing none."""
    if size is None or size >= samples:
        return fn(arrays)
    fn, whole = jax.checkpoint(fn), samples // size
    results = rejoined(xp, jax.lax.map(fn, by_sample(xp, take(xp, arrays, samples, 0, whole * size), whole)))
    if samples % size == 0:
        return results
    rest = fn(take(xp, arrays, samples, whole * size, samples))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), results, rest)
