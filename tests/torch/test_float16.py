"""Half precision against float32, for input gradients from very small to very large."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import purepen

NORMS = [1e-4, 1e-2, 1.0, 30.0, 1e3]


def critic_with_norm(norm, x):
    """Smooth, so that rounding moves no unit across a kink and only the range is put to the test."""
    layers = [nn.Conv2d(3, 8, 4, 2, 1), nn.Softplus(), nn.Conv2d(8, 8, 4, 2, 1), nn.Softplus()]
    critic = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 8 * 8, 1))
    gain = norm / purepen.input_gradients(critic, None, x).flatten(1).norm(dim=1).mean()
    with torch.no_grad():
        critic[2].weight *= gain.sqrt().clamp(max=1)
        critic[5].weight *= norm / purepen.input_gradients(critic, None, x).flatten(1).norm(dim=1).mean()
    return critic


def flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])


CALLS = {
    "r1": lambda *given: purepen.penalty(*given, kind="r1"),
    "two-sided": lambda *given: purepen.penalty(*given, kind=purepen.Kind(target=3), key=0),
    "vmap": lambda *given: purepen.penalty(*given, kind="r1", method="vmap"),
    "each sample": lambda *given: purepen.penalty(*given, kind="r1", reduction="none").mean(),
    "critic_loss": lambda *given: purepen.critic_loss(*given, kind="r1", loss="least-squares", weight=5)[0],
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_gradients_stay_close_to_float32(dtype, call, norm, device):
    real, fake = torch.randn(2, 8, 3, 32, 32)
    critic = critic_with_norm(norm, real)
    value = CALLS[call](critic, None, real, fake)
    expected = flat(torch.autograd.grad(value, list(critic.parameters()), allow_unused=True))

    scaler, optimiser = torch.amp.GradScaler(device.type), torch.optim.SGD(critic.parameters(), 0.0)
    with torch.autocast(device.type, dtype):
        value = CALLS[call](critic, None, real, fake)
    scaler.scale(value).backward()
    scaler.unscale_(optimiser)
    assert value.dtype == torch.float32
    assert (flat(p.grad for p in critic.parameters()) - expected).norm() <= 0.03 * expected.norm()


@pytest.mark.parametrize("call", ["r1", "critic_loss"])
def test_a_true_overflow_makes_the_scaler_skip_the_step(call, device):
    real, fake = torch.randn(2, 8, 3, 32, 32)
    critic = critic_with_norm(1e9, real)
    before = flat(critic.parameters()).detach()
    scaler, optimiser = torch.amp.GradScaler(device.type), torch.optim.SGD(critic.parameters(), 1.0)
    with torch.autocast(device.type, torch.float16):
        value = CALLS[call](critic, None, real, fake)
    scaler.scale(value).backward()
    scaler.step(optimiser)
    scaler.update()
    assert torch.equal(flat(critic.parameters()), before)
    assert scaler.get_scale() == 2**15


@pytest.mark.parametrize("norm", NORMS)
def test_a_jax_critic_in_float16_stays_close_to_float32(norm):
    draw = np.random.default_rng(0).standard_normal
    params = {"w": draw((3072, 16), np.float32) / 55, "v": draw(16, np.float32)}
    real, fake = jnp.asarray(draw((2, 8, 3072), np.float32))

    def critic(dtype, params, x):
        w, v, x = (array.astype(dtype) for array in (params["w"], params["v"], x))
        return jnp.tanh(x @ (w * min(norm, 1) ** 0.5)) @ (v * (norm / min(norm, 1) ** 0.5 / 3))

    def gradient(dtype, loss):
        def total(params):
            return purepen.critic_loss(
                functools.partial(critic, dtype), params, real, fake, kind="r1", loss=loss
            )[0]

        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(jax.jit(jax.grad(total))(params))])

    for loss in (None, "wasserstein"):
        expected = gradient(jnp.float32, loss)
        assert np.linalg.norm(gradient(jnp.float16, loss) - expected) <= 0.03 * np.linalg.norm(expected)


def test_per_sample_gradients_do_not_underflow_in_float16(device):
    real = torch.randn(4, 3, 32, 32)
    critic = critic_with_norm(1e-4, real)
    expected = flat(purepen.per_sample_grads(critic, None, real, kind="r1").values())
    with torch.autocast(device.type, torch.float16):
        found = flat(purepen.per_sample_grads(critic, None, real, kind="r1").values())
    assert (found - expected).norm() <= 0.03 * expected.norm()
