"""A critic that makes a mutable array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purepen


def with_scratch(w, x):
    scratch = jax.new_ref(jnp.zeros((len(x), 4)))
    scratch[...] = x @ w
    return jnp.tanh(scratch[...]).sum(1)


def test_it_is_right_on_the_whole_batch_and_refused_in_chunks():
    w, x = map(jnp.asarray, np.random.default_rng(0).normal(size=(2, 4, 4)).astype("float32"))

    def gradient(critic, **options):
        return jax.jit(lambda w, x: purepen.value_and_grad(critic, w, x, kind="r1", **options)[1])(w, x)

    np.testing.assert_allclose(
        gradient(with_scratch), gradient(lambda w, x: jnp.tanh(x @ w).sum(1)), 1e-5, 1e-6
    )
    with pytest.raises(purepen.UnsupportedCritic, match="mutable array"):
        gradient(with_scratch, chunk_size=2)
