"""`second_derivative="difference"` is within 1% in float32, beside ReLUs and on data of any scale."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

import purepen
from tests.kernels import on_the_host, opaque
from tests.properties import textbook
from tests.properties.checks import assert_agree, examples
from tests.properties.problems import LOSSES, problems
from tests.properties.running import solve

KERNELS = {
    "sin": (np.sin, np.cos),
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "square": (np.square, lambda x: 2 * x),
}
SETUPS = {
    "name": st.sampled_from(list(KERNELS)),
    "scale": st.sampled_from([1.0, 1e-3, 255.0]),
    "kind": st.sampled_from(["r1", "wgan-gp"]),
    "seed": st.integers(0, 2**16),
}


def arrays(scale, seed):
    """Three weights, and data."""
    draw = np.random.default_rng(seed).normal
    weights = [draw(size=(8, 8)) / 3 for _ in range(3)]
    return [weights[0] / max(scale, 1), *weights[1:]], *(draw(size=(2, 6, 8)) * scale)


def gradient(kernel, relu, convert, scale, kind, seed, **options):
    def critic(w, x):
        return relu(kernel(relu(x @ w[0]) @ w[1]) @ w[2]).sum(1)

    weights, real, fake = jax.tree.map(convert, arrays(scale, seed))
    found = purepen.value_and_grad(critic, weights, real, fake, kind=kind, key=0, **options)[1]
    return np.array([part.tolist() for part in found])


def assert_within_a_hundredth(found, expected):
    assert np.linalg.norm(found - expected) <= 0.01 * np.linalg.norm(expected)


@examples(40)
@given(**SETUPS)
def test_a_torch_kernel_between_relus(device, name, scale, kind, seed):
    op, setup = (
        getattr(torch, name),
        (torch.relu, lambda a: torch.tensor(a, device=device).float(), scale, kind, seed),
    )
    found = gradient(opaque(op), *setup, second_derivative="difference")
    assert_within_a_hundredth(found, gradient(op, *setup))


@examples(4)
@given(**SETUPS)
def test_a_jax_kernel_between_relus(device, name, scale, kind, seed):
    setup = jax.nn.relu, lambda a: jnp.asarray(a, jnp.float32), scale, kind, seed
    with jax.default_matmul_precision("highest"):
        found = gradient(on_the_host(*KERNELS[name]), *setup, second_derivative="difference")
        assert_within_a_hundredth(found, gradient(getattr(jnp, name), *setup))


@examples(20)
@given(problems(losses=(None, *LOSSES)))
def test_a_critic_that_needs_no_difference_equals_the_textbook(device, problem):
    assert_agree(solve(problem, device, second_derivative="difference"), textbook.solve(problem, device))
