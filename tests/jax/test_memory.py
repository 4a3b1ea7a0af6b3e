"""A JAX critic's long attention and checkpoints are honoured through both derivatives."""

import functools
from unittest import mock

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import purepen
from purepen._core import attention
from purepen._jax.jaxprs import equations

pytestmark = pytest.mark.usefixtures("x64")
KEY = jax.random.key(0)


def blocks_of(rows, size=0):
    """Of at least so many rows, and otherwise of `size` bytes."""
    return mock.patch.multiple(attention, BLOCK=rows, BYTES=size, BYTES_ON_CPU=size)


def heads(w, x):
    return (x @ w).reshape(*x.shape[:2], 4, 2)


def by_jax(**options):
    def attend(w, x):
        q, given = heads(w, x), {name: make(w, x) for name, make in options.items()}
        k = q[:, 2:, :2] if given.pop("grouped", False) else q
        return jax.nn.dot_product_attention(q, k, jnp.tanh(k), **given)

    return attend


def by_linen(**options):
    def attend(w, x):
        layer = linen.MultiHeadDotProductAttention(2, param_dtype=x.dtype, **options)
        params = layer.init(KEY, x[:, :2] @ w)
        return layer.apply(params, x @ w, mask=linen.make_causal_mask(x[..., 0]), rngs={"dropout": KEY})

    return attend


def by_nnx(w, x):
    return nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))(x @ w)


def by_hand(w, x):
    q = x @ w
    return jax.nn.softmax(q @ q.mT) @ q


def scanned(w, x):
    return jax.lax.scan(lambda h, w: (by_hand(w, h)[..., :3], None), x, jnp.stack([w, w / 2]))[0]


ATTENTIONS = {
    "jax.nn": by_jax(),
    "causal": by_jax(is_causal=lambda w, x: True),
    "window": by_jax(local_window_size=lambda w, x: (3, 1)),
    "padding": by_jax(mask=lambda w, x: x[:, None, None, :, 0] > 0),
    "lengths": by_jax(key_value_seq_lengths=lambda w, x: jnp.full(len(x), 5, jnp.int32)),
    "learnt bias": by_jax(bias=lambda w, x: (x @ w)[:, None, None, :, 0]),
    "grouped, fewer keys": by_jax(grouped=lambda w, x: True),
    "linen": by_linen(),
    "nnx": by_nnx,
    "by hand": by_hand,
    "jitted": jax.jit(by_jax()),
    "in a checkpoint": jax.checkpoint(by_jax()),
    "in a scan": scanned,
}


def r1(attend, w, x, **options):
    return purepen.penalty(lambda w, x: jnp.sin(attend(w, x)).reshape(len(x), -1), w, x, kind="r1", **options)


def data(tokens):
    return jax.random.normal(KEY, (3, 8)) / 2, jax.random.normal(KEY, (2, tokens, 3))


def kept_bytes(fn, w):
    """What the gradient by `w` holds between its forward and its backward pass."""
    pullback = jax.eval_shape(lambda w: jax.vjp(fn, w)[1], w)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(pullback))


@pytest.mark.parametrize("name", [*ATTENTIONS, "dropout"])
def test_blocks_change_no_result(name):
    attend, (w, x) = ATTENTIONS.get(name) or by_linen(dropout_rate=0.3, deterministic=False), data(11)
    textbook = jax.value_and_grad(
        lambda w: (jax.grad(lambda x: jnp.sin(attend(w, x)).sum())(x) ** 2).sum() / 2
    )
    with blocks_of(2):
        found = jax.jit(jax.value_and_grad(lambda w: r1(attend, w, x)))(w)
    # jax.nn takes its softmax in float32, whatever it is given.
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=1e-5), found, jax.jit(textbook)(w)
    )


@pytest.mark.parametrize("name", ATTENTIONS)
def test_memory_is_linear_in_the_length(name):
    with blocks_of(attention.BLOCK, 2**21):
        short, long = (
            kept_bytes(functools.partial(r1, ATTENTIONS[name], x=x), w) for w, x in map(data, (512, 2048))
        )
    assert long < 4.5 * short


@pytest.mark.parametrize("method", ["batch", "vmap"])
@pytest.mark.parametrize(("size", "count"), [(2**24, None), (2**23, 2), (2**22, 4), (1, 8)])
def test_blocks_are_sized_by_their_bytes(size, count, method):
    """The whole batch's matrix has 2**24, and a block has at least 128 rows."""
    w, x = data(1024)
    with blocks_of(attention.BLOCK, size):
        traced = jax.make_jaxpr(lambda w: r1(by_hand, w, x, method=method))(w)
    counts = {e.params["length"] for e in equations(traced.jaxpr) if e.primitive.name == "scan"}
    assert counts == {count} - {None}


@pytest.mark.parametrize("options", [{}, {"method": "vmap"}, {"chunk_size": 1}], ids=str)
def test_outside_jit_and_in_forward_mode(options):
    w, x = data(11)
    expected = jax.jvp(lambda w: r1(by_hand, w, x), (w,), (w,))
    with blocks_of(2):
        np.testing.assert_allclose(
            jax.jvp(lambda w: r1(by_hand, w, x, **options), (w,), (w,)), expected, 1e-10
        )


def test_a_checkpoint_keeps_nothing_of_its_inside():
    w, x = jnp.ones((3, 512)) / 100, jnp.ones((2, 5, 3))

    def block(w, x):
        return jnp.tanh(x @ w) @ w.T

    inside = 2 * 5 * 512 * x.dtype.itemsize
    assert kept_bytes(lambda w: r1(jax.checkpoint(block), w, x), w) < inside
    assert kept_bytes(lambda w: r1(block, w, x), w) > inside
    np.testing.assert_allclose(
        *(jax.grad(functools.partial(r1, f, x=x))(w) for f in (jax.checkpoint(block), block))
    )


def test_a_critic_may_branch_on_a_value_or_cache_a_table():
    table = functools.cache(lambda: jnp.arange(3.0) + 1)
    w, x = data(4)
    for _ in range(2):
        found = (
            r1(lambda w, x: x * table() @ w, w, x),
            r1(lambda w, x: x * table() @ w if x.sum() else x, w, x),
        )
        np.testing.assert_allclose(*found)
