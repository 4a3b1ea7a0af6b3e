"""A critic that makes a mutable array, or holds them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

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


class Counting(nnx.Module):
    def __init__(self):
        self.linear, self.calls = nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.BatchStat(jnp.ones(()))
        self.tied = self.linear.kernel

    def __call__(self, x):
        self.calls[...] += 1
        return jnp.tanh(self.linear(x) * self.calls[...] @ self.tied[...]).sum(1)


def arrays(tree):
    return [leaf[...] for leaf in jax.tree.leaves(tree)]


@pytest.mark.parametrize(
    ("sort", "options"),
    [("hijax", {}), *(("ref", o) for o in ({}, {"compile": True}, {"chunk_size": 2}, {"backend": "torch"}))],
    ids=str,
)
def test_a_model_of_refs_equals_a_plain_one(sort, options):
    x, found = jnp.asarray(np.random.default_rng(0).normal(size=(4, 3)), "float32"), []
    for is_on in (False, True):
        with nnx.var_defaults(**{sort: is_on}):
            model = Counting()
        held = model.calls.get_raw_value()
        value, gradients = purepen.value_and_grad(model, None, x, kind="r1", **options)
        assert model.calls[...] == 1
        total, _ = purepen.critic_loss(model, None, x, x, kind="r1", **options)
        assert model.calls[...] == 3
        assert (model.calls.get_raw_value() is held) == (is_on and sort == "ref")
        found.append([value, total, *arrays(gradients)])
    for plain, of_refs in zip(*found, strict=True):
        np.testing.assert_allclose(of_refs, plain, 1e-6)


def test_an_extra_sees_the_new_state_of_refs_under_jit_but_not_in_our_own_trace():
    with nnx.var_defaults(ref=True):
        model, x = Counting(), jnp.ones((4, 3))

    def step(x, **options):
        extra = lambda real, fake: model.calls[...]  # noqa: E731
        return purepen.critic_loss(model, None, x, x, kind="r1", extra=extra, **options)[1].extra

    with pytest.raises(purepen.UnsupportedCritic, match=r"compile=True.*jax\.jit"):
        step(x, compile=True)
    assert [jax.jit(step)(x), jax.jit(step)(x), model.calls[...]] == [3, 5, 5]


def test_a_ref_in_a_plain_pytree_is_refused():
    params = {"w": jax.new_ref(jnp.ones(3))}
    with pytest.raises(TypeError, match=r"jax\.Ref.*Pass its value"):
        purepen.value_and_grad(lambda p, x: x @ p["w"][...], params, jnp.ones((4, 3)), kind="r1")
