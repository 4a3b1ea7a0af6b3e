"""One small critic in each JAX library, and the penalties written out in JAX."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

REAL, FAKE = np.random.default_rng(0).normal(size=(2, 4, 3))
ALPHA = np.linspace(0.1, 0.9, 4)


class LinenCritic(linen.Module):
    train: bool

    @linen.compact
    def __call__(self, x):
        hidden = linen.Dense(5, param_dtype=float)(x)
        hidden = linen.BatchNorm(not self.train, param_dtype=float, force_float32_reductions=False)(hidden)
        hidden = linen.Dropout(0.3, deterministic=not self.train)(jnp.tanh(hidden))
        return linen.Dense(1, param_dtype=float)(hidden)


class NnxCritic(nnx.Module):
    def __init__(self, *, train):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(3, 5, param_dtype=float, rngs=rngs)
        self.norm = nnx.BatchNorm(5, use_running_average=not train, param_dtype=float, rngs=rngs)
        self.norm.mean, self.norm.var = nnx.BatchStat(jnp.zeros(5)), nnx.BatchStat(jnp.ones(5))
        self.dropout = nnx.Dropout(0.3, deterministic=not train, rngs=rngs)
        self.last = nnx.Linear(5, 1, param_dtype=float, rngs=rngs)

    def __call__(self, x):
        return self.last(self.dropout(jnp.tanh(self.norm(self.first(x)))))


class EquinoxCritic(eqx.Module):
    body: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    order: jax.Array

    def __init__(self):
        self.body = eqx.nn.MLP(3, "scalar", 5, 1, jnp.tanh, key=jax.random.key(0))
        self.dropout, self.order = eqx.nn.Dropout(0.3), jnp.array([2, 0, 1])

    def __call__(self, x, key):
        return self.body(self.dropout(x[self.order], key=key))


def norms(critic, x):
    return jnp.linalg.norm(jax.grad(lambda x: critic(x).sum())(x), axis=1)


def wgan_gp(critic, real, fake, alpha):
    return ((norms(critic, alpha[:, None] * real + (1 - alpha[:, None]) * fake) - 1) ** 2).mean()


def wasserstein_gp(critic, real, fake, alpha):
    return critic(fake).mean() - critic(real).mean() + 10 * wgan_gp(critic, real, fake, alpha)


def arrays(tree):
    """The arrays in `tree`, keys included, in NumPy."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return [np.array(jax.random.key_data(leaf) if "key" in str(leaf.dtype) else leaf) for leaf in leaves]


def assert_same_arrays(actual, expected):
    assert arrays(expected)
    for ours, theirs in zip(arrays(actual), arrays(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-11, strict=True)
