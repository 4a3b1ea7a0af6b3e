"""The demo's two networks as JAX functions, layer for layer those of `torch_gan`."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from purepen._cli.demo.settings import LATENT, SLOPE

Layer: TypeAlias = tuple[Array, Array]
Params: TypeAlias = list[Layer]

CRITIC_LAYERS = [(4 * 4 * 1, 32), (4 * 4 * 32, 64), (2 * 2 * 64, 128), (128, 1)]
GENERATOR_LAYERS = [(LATENT, 128), (128, 4 * 4 * 32), (3 * 3 * 32, 4)]


def initial(key: Array, layers: list[tuple[int, int]]) -> Params:
    """A weight and a bias for each (inputs, outputs), uniform within 1 / sqrt(inputs), as torch starts."""
    params = []
    for layer_key, (inputs, outputs) in zip(jax.random.split(key, len(layers)), layers, strict=True):
        values = jax.random.uniform(layer_key, (inputs + 1, outputs), minval=-1) / inputs**0.5
        params.append((values[:-1], values[-1]))
    return params


def critic(params: Params, images: Array) -> Array:
    x = _activation(convolution(params[0], images[..., None], size=4, stride=2))
    x = _activation(convolution(params[1], x, size=4, stride=2))
    x = _activation(_linear(params[2], x.reshape(len(x), -1)))
    return _linear(params[3], x)


def generator(params: Params, latents: Array) -> Array:
    x = _activation(_linear(params[0], latents))
    x = _activation(_linear(params[1], x)).reshape(-1, 4, 4, 32)
    x = convolution(params[2], x, size=3, stride=1)
    return jnp.tanh(x.reshape(-1, 4, 4, 2, 2).swapaxes(2, 3).reshape(-1, 8, 8))


def convolution(layer: Layer, x: Array, size: int, stride: int) -> Array:
    """Square, channels last, padded by 1. On a CPU, `lax.conv` is far slower to differentiate twice."""
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    span = x.shape[1] - size + 1
    for axis in (2, 1):
        x = jnp.concatenate([jax.lax.slice_in_dim(x, n, n + span, stride, axis) for n in range(size)], -1)
    return _linear(layer, x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


def _linear(layer: Layer, x: Array) -> Array:
    weight, bias = layer
    return x @ weight + bias


def _activation(x: Array) -> Array:
    return jax.nn.leaky_relu(x, SLOPE)
