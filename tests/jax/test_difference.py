"""`second_derivative="difference"` for a JAX critic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo

import purepen
from tests.kernels import on_the_host

W, REAL, FAKE = np.random.default_rng(0).normal(size=(3, 4, 4)).astype("float32")


kernel = on_the_host(np.sin, np.cos)


def gradient(op, **options):
    def total(w, real):
        def critic(w, x):
            return op(jnp.tanh(x @ w) @ w).sum(1)

        return purepen.critic_loss(critic, w, real, FAKE, loss="logistic", key=0, **options)[0].sum()

    return jax.value_and_grad(total, (0, 1))(jnp.asarray(W), jnp.asarray(REAL))


@pytest.mark.parametrize(
    "options",
    [{"kind": "r1"}, {"method": "vmap"}, {"chunk_size": 3}, {"detach": False}, {"reduction": "none"}],
    ids=str,
)
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_a_kernel_with_one_derivative(wrap, options):
    value, found = wrap(lambda: gradient(kernel, second_derivative="difference", **options))()
    exact, expected = gradient(jnp.sin, **options)
    np.testing.assert_allclose(value, exact, 1e-5)
    assert all(
        jnp.linalg.norm(a - b) <= 1e-3 * jnp.linalg.norm(b) for a, b in zip(found, expected, strict=True)
    )


@pytest.mark.parametrize("op", [jax.nn.relu, jax.nn.leaky_relu])
def test_the_rest_of_the_critic_stays_exact(op):
    found = gradient(lambda h: op(kernel(op(h))), kind="r1+r2", second_derivative="difference")[1]
    expected = gradient(lambda h: op(jnp.sin(op(h))), kind="r1+r2")[1]
    assert all(
        jnp.linalg.norm(a - b) <= 1e-3 * jnp.linalg.norm(b) for a, b in zip(found, expected, strict=True)
    )


def scaled_by(gain, sine):
    ruled = jax.custom_vjp(lambda h: sine(gain * h))
    ruled.defvjp(lambda h: (ruled(h), h), lambda h, g: jax.vjp(lambda h: sine(gain * h), h)[1](g))
    return ruled


@pytest.mark.parametrize("sine", [kernel, jnp.sin], ids=["one derivative", "two"])
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_a_rule_may_close_over_a_constant(wrap, sine):
    gain = jnp.linspace(1, 2, 4)
    found = wrap(lambda: gradient(scaled_by(gain, sine), kind="r1", second_derivative="difference"))()[1][0]
    expected = gradient(lambda h: jnp.sin(gain * h), kind="r1")[1][0]
    assert jnp.linalg.norm(found - expected) <= 1e-3 * jnp.linalg.norm(expected)


def test_a_rule_that_closes_over_a_parameter_is_refused():
    def critic(w, x):
        ruled = jax.custom_vjp(lambda h: kernel(h) * w[0])
        ruled.defvjp(lambda h: (ruled(h), h), lambda h, g: jax.vjp(kernel, h)[1](g))
        return ruled(x @ w).sum(1)

    with pytest.raises(purepen.UnsupportedCritic, match="closes over an array"):
        purepen.value_and_grad(critic, jnp.asarray(W), REAL, kind="r1", second_derivative="difference")


def test_a_backward_that_is_not_the_derivative_is_refused_or_nan_under_jit():
    reversal = on_the_host(np.sin, lambda x: -np.cos(x))
    call = functools.partial(gradient, reversal, kind="r1", second_derivative="difference")
    assert jnp.isnan(jax.jit(call)()[1][0]).all()
    with pytest.raises(purepen.UnsupportedCritic, match="found no step"):
        call()


@pytest.mark.parametrize("precision", [None, "default", "high"])
def test_a_kernels_products_are_differenced_in_full_precision(precision, monkeypatch, default_precision):
    """Every other product rounds its operands as TF32 does, on any device."""
    rounded, product = (
        functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=10),
        jax.lax.dot_general_p,
    )

    def as_on_a_gpu(*operands, impl=product.impl, **params):
        is_full = params["precision"] == (jax.lax.Precision.HIGHEST,) * 2
        return impl(*(operands if is_full else map(rounded, operands)), **params)

    def layer(h, sine=kernel):
        return sine(jax.lax.dot(h, h, precision=precision))

    fused = jax.custom_vjp(lambda h: layer(h))
    fused.defvjp(lambda h: (layer(h), h), lambda h, g: jax.vjp(layer, h)[1](g))
    expected = gradient(lambda h: layer(h / 2, jnp.sin), kind="r1")[1][0]
    monkeypatch.setattr(product, "impl", as_on_a_gpu)
    with jax.disable_jit():
        found = gradient(lambda h: fused(h / 2), kind="r1", second_derivative="difference")[1][0]
    assert jnp.linalg.norm(found - expected) <= 0.01 * jnp.linalg.norm(expected)


def test_cudnn_attention_is_refused_with_remedies_that_trace(monkeypatch):
    for name in ("check_cudnn_version", "check_compute_capability", "is_cuda_compute_capability_equal"):
        monkeypatch.setattr(fused_attention_stablehlo, name, lambda *_: 91500)

    def traced(implementation="cudnn", **options):
        def critic(w, x):
            h = (x @ w).astype(jnp.bfloat16)[:, :, None]
            return jax.nn.dot_product_attention(h, h, h, implementation=implementation).sum((1, 2, 3))

        call = functools.partial(purepen.value_and_grad, critic, **{"kind": "r1", "key": 0, **options})
        return jax.eval_shape(call, jnp.ones((8, 64)), jnp.ones((2, 512, 8)))[1].shape

    with pytest.raises(purepen.UnsupportedCritic, match=r'cuDNN.*implementation="xla"'):
        traced()
    approximate = purepen.Kind.named("approx-r1", noise=0.1)
    assert traced("xla") == traced(second_derivative="difference") == traced(kind=approximate) == (8, 64)
