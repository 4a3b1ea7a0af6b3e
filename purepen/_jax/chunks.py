"""Map a function over a batch in chunks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from purepen._core.arrays import Tree
from purepen._core.evaluate import by_sample, rejoined, take
from purepen._jax import arrays as xp
from purepen._jax import meshes


def in_chunks(fn: Callable[[Tree], Tree], arrays: Tree, samples: int, size: int | None) -> Tree:
    """`fn(arrays)`, for per-sample arrays and results. A gradient recomputes each chunk, storing none."""
    if size is None or size >= samples:
        return fn(arrays)
    sharding = meshes.batch_sharding(jax.tree.leaves(arrays)[0])

    @jax.checkpoint
    def of_chunk(chunk: Tree) -> Tree:
        return meshes.gathered(fn(meshes.spread(chunk, sharding)))

    arrays, whole = meshes.gathered(arrays), samples // size
    results = rejoined(
        xp, jax.lax.map(of_chunk, by_sample(xp, take(xp, arrays, samples, 0, whole * size), whole))
    )
    if samples % size:
        rest = of_chunk(take(xp, arrays, samples, whole * size, samples))
        results = jax.tree.map(lambda *parts: jnp.concatenate(parts), results, rest)
    return meshes.spread(results, sharding)
