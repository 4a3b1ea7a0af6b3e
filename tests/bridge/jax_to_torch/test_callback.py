"""The oracle under `jit`, while the caller runs ahead of it."""

import subprocess
import sys

RUNNING_AHEAD = """
import jax, jax.numpy as jnp, purepen

def critic(w, x, key):
    return jnp.sin((x * jax.random.bernoulli(jax.random.fold_in(key, 1), 0.8, x.shape)) @ w)

def penalty(w, key, backend):
    return purepen.penalty(lambda w, x: critic(w, x, key), w, jnp.ones((4, 3)), kind="r1", backend=backend)

step, key = jax.jit(penalty, static_argnums=2), jax.random.key(0)
slowly, matrix = jax.jit(lambda matrix: (matrix @ matrix)[0, :3] / 1000), jnp.ones((1000, 1000))
for _ in range(3):
    value = step(slowly(matrix), key, "torch")
    for _ in range(100):
        value = value * 1
assert jnp.allclose(value, step(jnp.ones(3), key, "jax"))
"""


def test_a_full_queue_of_later_computations_does_not_block_the_callback():
    """In another process, since the failure is a deadlock."""
    subprocess.run([sys.executable, "-c", RUNNING_AHEAD], check=True, timeout=120)
