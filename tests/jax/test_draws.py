"""A JAX critic's dropout has a mask for each sample however the batch is split, or the call is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import purepen

X = jnp.ones((8, 64))


def by_input(**options):
    return lambda *args, **more: purepen.input_gradients(*args, X, **options, **more)


def by_weight(*args, **more):
    return jax.tree.leaves(purepen.per_sample_grads(*args, X, kind="r1", **more))[-1]


SPLITS = {"chunks": by_input(chunk_size=3), "vmap": by_input(method="vmap"), "per sample": by_weight}
every_split = pytest.mark.parametrize("masks", SPLITS.values(), ids=SPLITS)


def distinct(rows):
    return len(np.unique(np.asarray(rows).reshape(len(X), -1) != 0, axis=0))


def dropped(w, x, key):
    return (x * jax.random.bernoulli(key, 0.5, x.shape)) @ w


@every_split
def test_an_nnx_model_draws_for_each_sample(masks):
    rngs = nnx.Rngs(0)
    assert (
        distinct(masks(nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(64, 1, rngs=rngs)), None)) == 8
    )


@every_split
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["plain", "jit"])
def test_one_key_for_the_batch_is_refused_and_the_remedy_works(masks, wrap):
    key, w = jax.random.key(0), jnp.ones(64)
    with pytest.raises(ValueError, match=r"same dropout mask.*jax\.random\.split"):
        masks(wrap(lambda w, x: dropped(w, x, key)), w)
    assert distinct(masks(wrap(jax.vmap(dropped, (None, 0, 0))), w, args=(jax.random.split(key, 8),))) == 8


@every_split
def test_a_draw_that_all_samples_are_meant_to_share_is_accepted(masks):
    assert (
        distinct(masks(lambda w, x: x @ (w * jax.random.bernoulli(jax.random.key(0), 0.5, w.shape)), X[0]))
        == 1
    )
