import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import purepen
from tests.bridge.jax_to_torch import models

RNG = np.random.default_rng(0)
REAL, FAKE = RNG.standard_normal((2, 6, 3), np.float32)


def with_rule(name, slope, *, reverse=False):
    """tanh, with this for its derivative."""

    def function(x):
        return jnp.tanh(x)

    function.__name__ = function.__qualname__ = name
    if reverse:
        ruled = jax.custom_vjp(function)
        ruled.defvjp(lambda x: (ruled(x), x), lambda x, g: (g * slope(x),))
    else:
        ruled = jax.custom_jvp(function)
        ruled.defjvps(lambda t, _, x: t * slope(x))
    return ruled


def slope(x):
    return 1 - jnp.tanh(x) ** 2


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvps(lambda t, *_: t)
sound = with_rule("sound", slope)
WRONG = {
    "off": with_rule("off", lambda x: 1.001 * slope(x)),
    "off_in_reverse": with_rule("off_in_reverse", lambda x: 1.001 * slope(x), reverse=True),
    "forgetful": with_rule("forgetful", lambda x: jax.lax.stop_gradient(slope(x))),
    "straight_through": straight_through,
}


def critic_with(function, dtype=None):
    def critic(params, x):
        hidden = x @ params["first"]
        hidden = sound(hidden.astype(dtype or hidden.dtype))
        return jax.nn.gelu(hidden + function(2 * hidden), approximate=False) @ params["last"]

    rng = np.random.default_rng(1)
    return critic, {"first": jnp.array(rng.normal(size=(3, 8))), "last": jnp.array(rng.normal(size=8))}


@pytest.mark.parametrize(
    "options",
    [{}, {"kind": "r1+r2", "reduction": "none", "chunk_size": 4}, {"kind": "approx-r1", "method": "vmap"}],
    ids=str,
)
def test_a_correct_critic_passes(options):
    report = purepen.crosscheck(*critic_with(sound), REAL, FAKE, **options)
    assert [row.name for row in report.rows] == ["value", "input gradients", "first", "last"]
    assert report.worst.error < 1e-10
    assert not jax.config.jax_enable_x64


@pytest.mark.filterwarnings("ignore:The critic uses batch norm")
@pytest.mark.parametrize(
    "make",
    [*models.MODELS.values(), functools.partial(models.of_linen, jnp.bfloat16)],
    ids=[*models.MODELS, "bfloat16"],
)
def test_each_librarys_layers_pass_and_keep_their_state(make):
    critic, params = make()
    real, fake = RNG.standard_normal((2, 2, 8, 8, 3), np.float32)
    real[:, :4] = fake[:, :4] = 0  # with biases of zero, exactly on the kinks
    before = str(nnx.state(critic)) if params is None else None
    report = purepen.crosscheck(critic, params, real, fake, args=(np.array([2, 0]),))
    assert report.ok, report
    assert len(report.rows) > 15
    assert params is not None or str(nnx.state(critic)) == before


@pytest.mark.parametrize("dtype", [None, jnp.float32], ids=["uncast", "cast"])
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_rule_fails_and_only_it_is_named(name, dtype):
    report = purepen.crosscheck(*critic_with(WRONG[name], dtype), REAL, FAKE)
    assert not report.ok
    (note,) = report.notes
    assert note.startswith(f"Suspect {name} ({__file__}:")
    assert report.rows[0].ok == (name == "forgetful")


def test_a_critic_that_is_all_straight_through_is_named_too():
    report = purepen.crosscheck(lambda w, x: straight_through(x @ w), jnp.ones(3), REAL, kind="r1")
    assert "Suspect straight_through" in str(report)


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_a_critic_may_assert_its_dtypes_and_cache_a_filter(precision):
    @functools.cache
    def blur():
        return jnp.array([[[0.25, 0.5, 0.25]]])

    def critic(w, x):
        assert x.dtype == w.dtype == jnp.float32
        return jax.nn.softplus(jax.lax.conv(x[:, None], blur(), (1,), "SAME")[:, 0] * w).sum(1)

    report = purepen.crosscheck(critic, jnp.arange(3.0), REAL.astype(precision), kind="r1")
    assert report.worst.error < 1e-10
    assert blur().dtype == jnp.float32
    assert critic(jnp.ones(3), REAL).shape == (6,)


def test_nan_is_no_agreement():
    report = purepen.crosscheck(*critic_with(sound), REAL * np.nan, FAKE)
    assert not report.ok
    assert "NaN" in str(report)


def test_it_is_refused_under_jit():
    with pytest.raises(ValueError, match="under jit"):
        jax.jit(lambda x: purepen.crosscheck(*critic_with(sound), x, kind="r1"))(REAL)
