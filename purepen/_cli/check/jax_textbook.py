"""The penalty as JAX projects write it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from purepen import Kind

Scores = Callable[[Array], Array]
"""A function from a batch to one number for each sample."""


def textbook_penalty(critic: Scores, real: Array, fake: Array, alpha: Array, kind: Kind, key: Array) -> Array:
    alpha = alpha.reshape(-1, *[1] * (real.ndim - 1))
    if kind.points == "between":
        points = [alpha * real + (1 - alpha) * fake]
    elif kind.points == "near-real":
        points = [
            real + alpha * kind.noise_scale * real.std() * jax.random.uniform(key, real.shape, real.dtype)
        ]
    else:
        points = {"real": [real], "fake": [fake], "both": [real, fake]}[kind.points]
    first, *rest = (_term(critic, x, kind, key) for x in points)
    return sum(rest, first)


def _term(critic: Scores, x: Array, kind: Kind, key: Array) -> Array:
    if kind.term == "difference":
        change = critic(x + kind.noise_scale * jax.random.normal(key, x.shape, x.dtype)) - critic(x)
        return jnp.square(change / kind.noise_scale).mean()
    gradient = jax.grad(lambda x: critic(x).sum())(x)
    excess = jnp.linalg.norm(gradient.reshape(len(x), -1), axis=1) - kind.target
    terms = (jax.nn.relu(excess) if kind.term == "one-sided" else excess) ** kind.power
    return terms.max() if kind.term == "max" else terms.mean()
