"""The scaling that `purepen._float16` describes, in JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purepen._float16 import COTANGENT_NORM, FACTOR, REACH, WINDOW
from purepen._jax import arrays as xp


def in_range(scaled: Callable[[list[Array], Array], Any], x: list[Array], trial: list[Array]) -> Any:
    """`scaled(x, 1)` in float32, with its own and its cotangents' passes scaled. `trial`: its gradients."""
    largest = jnp.stack([jnp.abs(xp.widen(xp.constant(g))).max() for g in trial]).max()
    size = jnp.round(jnp.log2(jnp.nan_to_num(largest, nan=jnp.inf)))
    scale = jnp.exp2(jnp.clip(size.clip(*WINDOW) - size, *FACTOR))
    closed = jax.make_jaxpr(lambda x, scale: jax.tree.map(xp.widen, scaled(x, scale)), return_shape=True)
    traced, shapes = closed(x, scale)
    floats = [index for index, const in enumerate(traced.consts) if xp.is_inexact(const)]
    others = [const for const in traced.consts if not xp.is_inexact(const)]

    def plain(x: list[Array], captured: list[Array], others: list[Array], scale: Array) -> Any:
        parts = iter(others), iter(captured)
        consts = [next(parts[index in floats]) for index in range(len(traced.consts))]
        return jax.tree.unflatten(
            jax.tree.structure(shapes), jax.core.eval_jaxpr(traced.jaxpr, consts, *x, scale)
        )

    def forward(x: list[Array], captured: list[Array], others: list[Array], scale: Array) -> Any:
        outputs, pull = jax.vjp(lambda x, captured: plain(x, captured, others, scale), x, captured)
        return outputs, (pull, scale)

    def backward(kept: Any, cotangents: Any) -> Any:
        """One pass for the scores and one for the gradients, which may differ by more than the range."""
        pull, scale = kept
        zeros = jax.tree.map(jnp.zeros_like, cotangents)
        by_scores = _pulled(pull, (cotangents[0], zeros[1]), scale)
        by_gradients = _pulled(pull, (zeros[0], cotangents[1]), 2.0**COTANGENT_NORM)
        return *jax.tree.map(jnp.add, by_scores, by_gradients), None, None

    guarded = jax.custom_vjp(plain)
    guarded.defvjp(forward, backward)
    scores, gradients = guarded(x, [traced.consts[index] for index in floats], others, scale)
    return scores, [g / scale for g in gradients]


def _pulled(pull: Callable[[Any], Any], cotangents: Any, norm: Any) -> Any:
    now = jnp.stack([jnp.linalg.norm(array.ravel()) for array in jax.tree.leaves(cotangents)]).max()
    factor = jnp.exp2(jnp.round(jnp.log2(norm / now)).clip(*REACH))
    found = pull(jax.tree.map(lambda array: (array * factor).astype(array.dtype), cotangents))
    return jax.tree.map(lambda g: (xp.widen(g) / factor).astype(g.dtype), found)
