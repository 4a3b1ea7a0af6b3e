"""`crosscheck` keeps float64 in max pooling's second derivative, which JAX rounds on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.interpreters import mlir
from jax._src.lax.windowed_reductions import select_and_gather_add_p

import purepen
from purepen._bridge.jax_to_torch import float64
from tests.bridge.jax_to_torch.cases import CASES, ties
from tests.bridge.jax_to_torch.test_translations import X, derivatives
from tests.properties.checks import assert_agree


def pool(h):
    return lax.reduce_window(h, -jnp.inf, lax.max, (1, 2, 2), (1, 2, 2), "VALID")


POOLS = {name: CASES[name] for name in ("max pool at ties", "window max", "window min")} | {
    "min at ties": lambda x: lax.reduce_window(ties(x), np.inf, lax.min, (2, 3), (1, 1), "VALID"),
    "tangent": lambda x: jax.jvp(pool, (ties(x)[None],), (x[None] ** 2,))[1],
    "cotangent": lambda x: jax.grad(lambda h: jnp.sin(pool(h)).sum())(ties(x)[None]),
}


@pytest.mark.parametrize("case", POOLS.values(), ids=POOLS)
def test_the_exact_pooling_is_jaxs_own_on_a_cpu(case, x64):
    def orders(fn):
        return jax.jit(derivatives(lambda fn, x: jax.grad(fn)(x), fn))(X)

    found = orders(lambda x: float64.run(jax.make_jaxpr(case)(x), x)[0])
    with jax.default_device("cpu"):
        assert_agree(found, orders(case))


@pytest.fixture
def lowered_as_on_a_gpu(monkeypatch):
    rules = mlir._platform_specific_lowerings
    monkeypatch.setitem(rules["cpu"], select_and_gather_add_p, rules["cuda"][select_and_gather_add_p])


def with_a_rule(fn):
    ruled = jax.custom_vjp(fn)
    ruled.defvjp(lambda h: (fn(h), h), lambda h, g: jax.vjp(fn, h)[1](g))
    return ruled


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, with_a_rule], ids=["plain", "jit", "custom_vjp"])
def test_crosscheck_passes_max_pooling(wrap, lowered_as_on_a_gpu):
    def critic(w, x):
        return jnp.tanh(wrap(pool)(jnp.sin(x @ w))).sum((1, 2))

    w, *rows = np.random.default_rng(0).standard_normal((5, 6, 6), np.float32)
    assert purepen.crosscheck(critic, jnp.asarray(w), jnp.stack(rows), kind="r1").ok
