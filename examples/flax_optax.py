"""WGAN-LP with Flax Linen and optax in a jitted step. The generator learns a Gaussian around (2, -1)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from jax import Array

import purepen


@jax.jit
def step(critic: TrainState, generator: TrainState, key: Array) -> tuple[TrainState, TrainState]:
    data_key, latent_key, penalty_key = jax.random.split(key, 3)
    real = jnp.array([2.0, -1.0]) + 0.5 * jax.random.normal(data_key, (64, 2))
    latents = jax.random.normal(latent_key, (64, 2))

    def score(params: Any, x: Array) -> Array:
        return critic.apply_fn({"params": params}, x)

    def generate(params: Any) -> Array:
        return generator.apply_fn({"params": params}, latents)

    def critic_loss(params: Any) -> tuple[Array, Any]:
        # Under jit a random kind needs a key; without one every step would draw the same points.
        return purepen.critic_loss(
            score, params, real, generate(generator.params), kind="wgan-lp", key=penalty_key
        )

    grads, _stats = jax.grad(critic_loss, has_aux=True)(critic.params)
    critic = critic.apply_gradients(grads=grads)
    grads = jax.grad(lambda params: -score(critic.params, generate(params)).mean())(generator.params)
    return critic, generator.apply_gradients(grads=grads)


def start(model: nn.Module, key: Array, learning_rate: float) -> TrainState:
    params = model.init(key, jnp.ones((1, 2)))["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(learning_rate, 0.0, 0.9))


def main(steps: int = 1500) -> Array:
    critic_key, generator_key, train_key, sample_key = jax.random.split(jax.random.key(0), 4)
    critic = start(nn.Sequential([nn.Dense(32), nn.leaky_relu, nn.Dense(1)]), critic_key, 2e-2)
    generator = start(nn.Dense(2), generator_key, 4e-3)
    for key in jax.random.split(train_key, steps):
        critic, generator = step(critic, generator, key)
    return generator.apply_fn({"params": generator.params}, jax.random.normal(sample_key, (1000, 2)))


if __name__ == "__main__":
    print("mean of the generated points:", main().mean(0))
