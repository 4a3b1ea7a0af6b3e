"""`second_derivative="difference"` for a JAX critic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purepen

W, REAL, FAKE = np.random.default_rng(0).normal(size=(3, 4, 4)).astype("float32")


@jax.custom_vjp
def kernel(x):
    """JAX can differentiate neither it nor its backward."""
    return jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")


kernel.defvjp(
    lambda x: (kernel(x), x), lambda x, g: (g * jax.pure_callback(np.cos, x, x, vmap_method="expand_dims"),)
)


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
def test_a_kink_earns_one_warning(op):
    with pytest.warns(UserWarning, match="has a kink in") as caught:
        gradient(op, kind="r1+r2", second_derivative="difference")
    assert len(caught) == 1
