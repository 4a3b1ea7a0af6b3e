"""Find out whether a critic's samples interact."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purepen._calling import each
from purepen._jax import arrays as xp
from purepen._jax.critics import Forward
from purepen._pieces import take
from purepen._plan import Site


def samples_interact(forward: Forward, site: Site, samples: int, at_most: int | None) -> bool:
    """Put NaN in the first sample and watch the others' scores, on `at_most` samples if the critic allows.

    The answer is needed while `jit` is still tracing, so traced values are replaced by made-up ones.
    """
    if samples < 2:
        return False
    count = min(max(at_most or samples, 2), samples)
    try:
        return _interact(forward, take(xp, site, samples, 0, count), count)
    except (TypeError, ValueError, AssertionError):
        if count == samples:
            raise
        return _interact(forward, site, samples)


def _interact(forward: Forward, site: Site, count: int) -> bool:
    inputs, structure = jax.tree.flatten((site.x, site.arrays))
    traced = jax.make_jaxpr(lambda *inputs: each(forward(*jax.tree.unflatten(structure, inputs))))(*inputs)

    def others_nan(inputs: list[Any]) -> Any:
        scores = jax.core.eval_jaxpr(traced.jaxpr, consts, *inputs)
        return np.concatenate([np.isnan(np.asarray(array)).reshape(count, -1)[1:] for array in scores], 1)

    with jax.core.eval_context(), jax.debug_nans(False):
        consts = [_made_up(const) if isinstance(const, jax.core.Tracer) else const for const in traced.consts]
        inputs = [_made_up(array) for array in inputs]
        spoiled = [
            array.at[: len(array) // count].set(jnp.nan) if xp.is_float(array) else array for array in inputs
        ]
        after = others_nan(spoiled)
        return bool(after.any() and (after & ~others_nan(inputs)).any())


def _made_up(like: Array) -> Array:
    """Small and positive, so that it serves as a weight or a variance alike."""
    if xp.is_float(like):
        return jnp.asarray(
            np.random.default_rng(0).uniform(0.5, 1, like.shape) / max(like.size, 1) ** 0.5, like.dtype
        )
    return jnp.ones(like.shape, bool) if like.dtype == bool else jnp.zeros(like.shape, like.dtype)
