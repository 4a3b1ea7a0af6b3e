"""A small critic and its data, in each framework."""

import jax.numpy as jnp
import torch
from torch import nn

import purepen


def conv_critic():
    layers = [
        nn.Conv2d(2, 4, 3),
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.AvgPool2d(2),
        nn.Conv2d(4, 4, 1),
        nn.ReLU(),
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 1)).double()


def images(batch=5):
    return torch.randn(2, batch, 2, 6, 6, dtype=torch.float64)


def gradients(value, module):
    return torch.autograd.grad(value, list(module.parameters()), materialize_grads=True)


def expected(critic, real, fake, **options):
    value, grads = purepen.value_and_grad(critic, None, real, fake, **options)
    return value, tuple(grads.values())


def jax_critic(params, x):
    return jnp.tanh(x @ params["w"]) @ params["v"]


def jax_problem():
    w, v, real, fake = (
        jnp.asarray(torch.randn(shape).numpy(force=True)) for shape in [(3, 4), (4,), (5, 3), (5, 3)]
    )
    return {"w": w, "v": v}, real, fake
