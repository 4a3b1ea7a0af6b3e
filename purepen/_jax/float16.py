"""The scaling that `purepen._core.float16` describes, in JAX."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from purepen._core.arrays import Tree
from purepen._core.float16 import COTANGENT_NORM, FACTOR, REACH, WINDOW
from purepen._jax import arrays as xp
from purepen._jax.closure import opened


def in_range(scaled: Callable[[list[Array], Array], Tree], x: list[Array], trial: list[Array]) -> Tree:
    """The gradients and outputs in float32, with both backward passes scaled.

    `scaled(x, factor)` gives them for the critic times `factor`; `trial` holds the gradients for 1.
    """
    largest = jnp.stack([jnp.abs(xp.widen(xp.constant(g))).max() for g in trial]).max()
    size = jnp.round(jnp.log2(jnp.nan_to_num(largest, nan=jnp.inf)))
    scale = jnp.exp2(jnp.clip(size.clip(*WINDOW) - size, *FACTOR))
    plain, floats, others, _ = opened(lambda x, scale: jax.tree.map(xp.widen, scaled(x, scale)), x, scale)

    def forward(floats: list[Array], others: list[Array], x: list[Array], scale: Array) -> Tree:
        return jax.vjp(lambda floats, x: plain(floats, others, x, scale), floats, x)

    def backward(pull: Callable[[Tree], Tree], cotangents: Tree) -> Tree:
        """One pass for the scores and one for the gradients, which may differ by more than the range."""
        zeros = jax.tree.map(jnp.zeros_like, cotangents)
        by_scores = _pulled(pull, (zeros[0], cotangents[1]), 1.0)
        by_gradients = _pulled(pull, (cotangents[0], zeros[1]), 2.0**COTANGENT_NORM)
        by_floats, by_x = jax.tree.map(jnp.add, by_scores, by_gradients)
        return by_floats, None, by_x, None

    guarded = jax.custom_vjp(plain)
    guarded.defvjp(forward, backward)
    return jax.tree.map(lambda array: array / scale, guarded(floats, others, x, scale))


def _pulled(pull: Callable[[Tree], Tree], cotangents: Tree, norm: float) -> Tree:
    now = jnp.stack([jnp.linalg.norm(array.ravel()) for array in jax.tree.leaves(cotangents)]).max()
    factor = jnp.exp2(jnp.round(jnp.log2(norm / now)).clip(*REACH))
    found = pull(jax.tree.map(lambda array: (array * factor).astype(array.dtype), cotangents))
    return jax.tree.map(lambda g: (xp.widen(g) / factor).astype(g.dtype), found)
