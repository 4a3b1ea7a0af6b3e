"""Calls under both frameworks' default flags, with which a GPU rounds many products to TF32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import purepen
from tests.kernels import on_the_host, opaque

pytestmark = pytest.mark.usefixtures("default_precision")

# cuDNN takes its tensor cores only for enough channels. The critic is smooth, so no rounding crosses a kink.
RNG = np.random.default_rng(0)
W, X = RNG.standard_normal((64, 64, 3, 3), np.float32) / 24, RNG.standard_normal((4, 64, 8, 8), np.float32)
TF32 = 5e-3
"""Ten times the rounding of one operand."""


def block(x, w):
    return F.conv2d(x, w, padding=1).tanh()


def in_torch(w, x, block=block):
    return block(x, w).square().sum((1, 2, 3))


def jax_block(x, w, tanh=jnp.tanh):
    return tanh(jax.lax.conv(x, w, (1, 1), "SAME"))


def in_jax(w, x, block=jax_block):
    return jnp.square(block(x, w)).sum((1, 2, 3))


@pytest.fixture
def tensors(device):
    return torch.tensor(W, device=device), torch.tensor(X, device=device)


@pytest.fixture(scope="module")
def error():
    """A gradient's distance from that of the hand-written R1, in float64 on the CPU."""
    w, x = (torch.tensor(array, dtype=torch.float64, device="cpu", requires_grad=True) for array in (W, X))
    (slopes,) = torch.autograd.grad(in_torch(w, x).sum(), x, create_graph=True)
    exact = torch.autograd.grad(slopes.square().sum() / len(x), w)[0].numpy()
    return lambda found: np.linalg.norm(np.array(found.tolist()) - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("options", [{}, {"method": "vmap"}, {"chunk_size": 3}, {"backend": "jax"}], ids=str)
def test_a_torch_critic(options, tensors, error):
    assert error(purepen.value_and_grad(in_torch, *tensors, kind="r1", **options)[1]) < TF32


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_jax_critic(backend, error):
    assert (
        error(purepen.value_and_grad(in_jax, jnp.array(W), jnp.array(X), kind="r1", backend=backend)[1])
        < TF32
    )


def test_crosscheck_raises_no_false_alarm(tensors):
    assert purepen.crosscheck(in_torch, *tensors, kind="r1").ok
    assert purepen.crosscheck(in_jax, jnp.array(W), jnp.array(X), kind="r1").ok


@pytest.mark.parametrize("matmul", [False, True], ids=["default", "TF32 for matrices too"])
def test_the_difference_of_a_torch_convolution(matmul, tensors, error, request):
    if matmul:
        request.getfixturevalue("tf32_matrices")
    kernel, options = opaque(block), {"kind": "r1", "second_derivative": "difference"}
    assert error(purepen.value_and_grad(lambda w, x: in_torch(w, x, kernel), *tensors, **options)[1]) < 0.01
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == (True, matmul)


def test_the_difference_of_a_jax_convolution(error):
    tanh = on_the_host(np.tanh, lambda x: 1 - np.tanh(x) ** 2)
    block = jax.jit(lambda x, w: jax_block(x, w, tanh))
    kernel, options = jax.custom_vjp(block), {"kind": "r1", "second_derivative": "difference"}
    kernel.defvjp(lambda *inputs: (block(*inputs), inputs), lambda inputs, g: jax.vjp(block, *inputs)[1](g))
    found = purepen.value_and_grad(lambda w, x: in_jax(w, x, kernel), jnp.array(W), jnp.array(X), **options)
    assert error(found[1]) < 0.01
