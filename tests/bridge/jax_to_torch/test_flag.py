"""`backend="torch"` on a JAX critic, inside and outside JAX's transforms. The properties have the options."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import purepen
from purepen._cli.measure import peak_bytes
from tests.bridge.jax_to_torch import models
from tests.properties.checks import assert_agree

RNG = np.random.default_rng(0)
REAL, FAKE = RNG.standard_normal((2, 5, 3))
PARAMS = {"first": RNG.standard_normal((3, 4)), "last": RNG.standard_normal(4)}


def critic(params, x):
    return jnp.tanh(x @ params["first"]) @ params["last"]


def penalty(params, backend, **options):
    return purepen.penalty(critic, params, jnp.array(REAL), FAKE, key=1, backend=backend, **options)


def squares(tree):
    return sum((leaf**2).sum() for leaf in jax.tree.leaves(tree))


AROUND = {
    "nothing": lambda f: f,
    "grad": jax.value_and_grad,
    "jit": lambda f: jax.jit(jax.value_and_grad(lambda p: 3 * f(p))),
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "third order": lambda f: jax.grad(lambda p: squares(jax.grad(f)(p))),
    "chunks, third order": lambda f: jax.grad(lambda p: squares(jax.grad(f)(p, chunk_size=2))),
    "each sample": lambda f: jax.jacrev(functools.partial(f, reduction="none")),
    "vmap": lambda f: lambda p: jax.vmap(jax.grad(f))(jax.tree.map(lambda a: jnp.stack([a, -2 * a]), p)),
    "scan": lambda f: jax.grad(lambda p: jax.lax.map(lambda w: f(p, weight=w), jnp.arange(3.0)).sum()),
    "weight": lambda f: lambda p: jax.grad(lambda w: f(p, weight=w))(2.0),
}


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_it_equals_jax_inside_any_transform(x64, around):
    found, expected = (around(functools.partial(penalty, backend=b))(PARAMS) for b in ("torch", "jax"))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(found))
    assert_agree({"": found}, {"": expected})


def test_no_derivative_of_jaxs_takes_part():
    @jax.custom_jvp
    def square(x):
        return x**2

    square.defjvp(lambda x, v: (square(*x), 2 * jax.lax.stop_gradient(*x) * v[0]))  # wrong to second order

    def r1(w):
        def critic(_, x):
            return square(w * x[:, 0]) * jax.lax.stop_gradient(w)

        return purepen.penalty(critic, None, jnp.ones((2, 1)), kind="r1", backend="torch")

    # The input gradient is 2 w² s, where s is w as a constant; R1 is 4 w⁴ s², and its gradient 16 w³ s².
    assert jax.value_and_grad(r1)(2.0) == (256, 512)


def test_complex_parameters_keep_jaxs_convention(x64):
    def gradients(backend):
        def critic(z, x):
            return jnp.abs(jnp.exp(x @ z))

        call = functools.partial(purepen.penalty, critic, real=REAL, kind="r1", backend=backend)
        z = jnp.array([0.2 + 0.3j, -0.1j, 0.5])
        return {"": [jax.jit(jax.grad(call))(z), purepen.value_and_grad(*call.args, z, **call.keywords)[1]]}

    assert_agree(gradients("torch"), gradients("jax"))


@pytest.mark.filterwarnings("ignore:The critic uses batch norm")
def test_an_nnx_models_state_comes_back_under_jit():
    real, fake = RNG.standard_normal((2, 2, 8, 8, 3), np.float32)

    def after_a_step(backend):
        @nnx.jit
        def step(model):
            options = {"kind": "r1", "args": (jnp.array([0, 1]),), "backend": backend}
            total, _ = purepen.critic_loss(model, None, real, fake, **options)
            return total

        model = models.of_nnx()[0]
        total = step(model)
        return {"total": total, "mean": model.norm.mean[...], "draws": model.drop.rngs.count[...].astype(int)}

    assert_agree(after_a_step("torch"), after_a_step("jax"), 1e-5)


def test_batch_norm_earns_its_warning():
    with pytest.warns(UserWarning, match="batch norm"):
        purepen.penalty(
            *models.of_nnx(), jnp.ones((2, 8, 8, 3)), kind="r1", args=(jnp.array([0, 1]),), backend="torch"
        )


def test_half_precision_is_computed_in_float32_and_returned_as_it_came():
    params, real = jax.tree.map(lambda a: jnp.array(a, jnp.bfloat16), (PARAMS, REAL))
    call = functools.partial(purepen.value_and_grad, critic, kind="r1")
    value, gradients = jax.jit(functools.partial(call, backend="torch"))(params, real)
    expected, exact = call(*jax.tree.map(lambda a: a.astype(jnp.float32), (params, real)))
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    np.testing.assert_array_equal(gradients["last"], exact["last"].astype(jnp.bfloat16), strict=True)


@pytest.mark.parametrize("setting", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_torchs_own_settings_change_nothing(setting):
    params, real = jax.tree.map(jnp.float32, (PARAMS, REAL))
    call = functools.partial(purepen.value_and_grad, critic, params, real, kind="r1", backend="torch")
    with setting():
        found = call()
    assert_agree({"": found}, {"": call()}, 0)


def test_chunks_bound_its_memory(device):
    params = {"first": jnp.ones((3, 2048)), "last": jnp.ones(2048)}

    def peak(size):
        call = functools.partial(purepen.value_and_grad, critic, params, jnp.ones((128, 3)), kind="r1")
        return peak_bytes(lambda: call(backend="torch", chunk_size=size), device)

    assert peak(16) < peak(None) / 4


def test_a_cached_table_stays_an_array():
    table = functools.cache(lambda: jnp.sin(jnp.arange(3.0)))
    purepen.penalty(lambda _, x: x @ table(), None, jnp.ones((2, 3)), kind="r1", backend="torch")
    assert not isinstance(table(), jax.core.Tracer)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["eager", "jit"])
class TestRefusals:
    def refuse(self, around, critic, **options):
        options = {"kind": "r1", "key": 0, "backend": "torch", **options}
        return around(lambda w: purepen.value_and_grad(critic, w, jnp.ones((2, 3)), **options))(jnp.eye(3))

    def test_a_primitive_with_no_translation_is_named_with_its_line(self, around):
        jnp.linalg.eigvalsh(jnp.eye(3))  # so that the jit inside it has another first caller
        line = inspect.currentframe().f_lineno + 3

        def critic(w, x):
            return x @ jnp.linalg.eigvalsh(w)

        with pytest.raises(purepen.UnsupportedCritic, match=rf"eigh \(.*test_flag.py, line {line}\)"):
            self.refuse(around, critic)

    def test_unless_nothing_differentiates_it(self, around):
        value, _ = self.refuse(around, lambda w, x: x @ jnp.linalg.eigvalsh(jax.lax.stop_gradient(w)))
        assert float(value) == pytest.approx(3)

    def test_it_is_found_where_a_loop_carries_the_input_to_it(self, around):
        def critic(w, x):
            step = lambda carry, _: ((x, carry[0], jax.lax.igamma(2.0, carry[1])), None)  # noqa: E731
            return jax.lax.scan(step, (jnp.ones((2, 3)),) * 3, length=3)[0][2]

        with pytest.raises(purepen.UnsupportedCritic, match="igamma"):
            self.refuse(around, critic)

    def test_no_path(self, around):
        with pytest.raises(ValueError, match="differentiable path"):
            self.refuse(around, lambda w, x: jax.lax.stop_gradient(x) @ w, kind="r1")

    def test_a_branch_on_a_value(self, around):
        with pytest.raises(purepen.UnsupportedCritic, match="needs an array's value"):
            self.refuse(around, lambda w, x: x @ w if x.sum() > 0 else x)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.grad], ids=["value", "gradient"])
def test_a_gradient_reversal_is_refused(wrap):
    @jax.custom_vjp
    def reversal(x):
        return x

    reversal.defvjp(lambda x: (x, None), lambda _, g: (-g,))

    def r1(w):
        return purepen.penalty(lambda w, x: reversal(w * x), w, jnp.ones((2, 1)), kind="r1", backend="torch")

    with pytest.raises(purepen.UnsupportedCritic, match=r'reversal .*backend="jax"'):
        wrap(r1)(2.0)
