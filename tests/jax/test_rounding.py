"""XLA may compute an array twice, and round it in two ways."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import purepen


def test_max_gp_keeps_its_gradient_when_the_terms_miss_their_saved_maximum():
    calls = itertools.count()

    def drifting():
        return np.float32(1 + next(calls) * 1e-6)

    def penalty(w):
        gain = jax.pure_callback(drifting, jax.ShapeDtypeStruct((), jnp.float32))
        x = jnp.array([[1.0], [3.0], [2.0]])
        return purepen.penalty(lambda w, x: w * x[:, 0] ** 2 / 2, w * gain, x, x, kind="max-gp", key=0)

    recomputed = jax.checkpoint(penalty, policy=lambda op, *_, **__: op.name == "reduce_max")
    np.testing.assert_allclose(jax.grad(recomputed)(2.0), jax.grad(penalty)(2.0), rtol=1e-4)
    assert next(calls) == 3
