"""Each translation equals JAX's own primitive, in its value and its first two derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from purepen._bridge.jax_to_torch import control, engine, marks
from purepen._bridge.jax_to_torch.translations import TABLE
from purepen._jax.jaxprs import equations
from tests.bridge.jax_to_torch.cases import CASES
from tests.float64 import exact_pooling
from tests.properties.checks import assert_agree

pytestmark = pytest.mark.usefixtures("x64")
X = np.random.default_rng(0).standard_normal((4, 6))


def derivatives(gradient, case):
    def curved(fn):
        def total(x):
            y = fn(x[0])
            return jnp.sin(y + np.arange(y.size).reshape(y.shape)).sum()

        return lambda x: gradient(total, [x])[0]

    return lambda x: {"value": case(x), "first": curved(case)(x), "second": curved(curved(case))(x)}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_equals_jax_to_second_order(case):
    by_jax = jax.jit(derivatives(lambda fn, x: jax.grad(fn)(x), exact_pooling(case)))(X)
    assert np.abs(by_jax["second"]).max() > 0
    assert_agree(engine.run(derivatives(marks.gradient, case), X), by_jax)


def test_the_cases_reach_every_translation():
    reached = {e.primitive.name for case in CASES.values() for e in equations(jax.make_jaxpr(case)(X).jaxpr)}
    not_in_this_jax = set() if hasattr(jax.lax, "stack") else {"stack", "unstack"}
    assert TABLE.keys() - reached == not_in_this_jax
    assert {"jit", "scan", "cond", "custom_jvp_call", "custom_vjp_call"} <= reached & {*control.PRIMITIVES}


def test_a_while_loop_is_differentiated_although_jax_cannot():
    def doubled_until_large(x):
        return jax.lax.while_loop(lambda y: y[0, 0] ** 2 < 1, lambda y: 2 * y + x * 0, x)

    factor = 2 ** np.ceil(-np.log2(abs(X[0, 0])))
    expected = derivatives(lambda fn, x: jax.grad(fn)(x), lambda x: factor * x)(X)
    assert_agree(engine.run(derivatives(marks.gradient, doubled_until_large), X), expected)
