"""The demo's GAN in JAX: one jitted step, with optax."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import purepen
from purepen._cli.demo.jax_models import CRITIC_LAYERS, GENERATOR_LAYERS, Params, critic, generator, initial
from purepen._cli.demo.settings import BETAS, CRITIC_STEPS, LEARNING_RATE, Floats, Settings
from purepen._cli.usage import jax_device


class Player(NamedTuple):
    params: Params
    optimizer_state: Any

    def updated(self, optimizer: optax.GradientTransformation, grads: Params) -> "Player":
        updates, state = optimizer.update(grads, self.optimizer_state)
        return Player(optax.apply_updates(self.params, updates), state)


class State(NamedTuple):
    critic: Player
    generator: Player
    key: Array


class JaxGan:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device = jax_device(settings.device)
        self.critic_optimizer, self.generator_optimizer = (
            optax.adam(optax.linear_schedule(LEARNING_RATE, 0.0, updates * settings.steps), *BETAS)
            for updates in (CRITIC_STEPS, 1)
        )
        self.state = jax.jit(self._start)(jax.device_put(jax.random.key(settings.seed), self.device))
        self._jitted_step = jax.jit(self._step)

    def _start(self, key: Array) -> State:
        key, critic_key, generator_key = jax.random.split(key, 3)
        d, g = initial(critic_key, CRITIC_LAYERS), initial(generator_key, GENERATOR_LAYERS)
        return State(
            Player(d, self.critic_optimizer.init(d)), Player(g, self.generator_optimizer.init(g)), key
        )

    def step(self, reals: Floats, latents: Floats) -> Floats:
        self.state, norms = self._jitted_step(self.state, reals, latents)
        return np.asarray(norms)

    def _step(self, state: State, reals: Array, latents: Array) -> tuple[State, Array]:
        state, norms = jax.lax.scan(self._update_critic, state, (reals, latents[:-1]))
        return self._update_generator(state, reals[-1], latents[-1]), norms[-1]

    def _update_critic(self, state: State, batch: tuple[Array, Array]) -> tuple[State, Array]:
        real, latents = batch
        fake = generator(state.generator.params, latents)
        next_key, key = jax.random.split(state.key)
        loss, weight = self.settings.objective

        def objective(params: Params) -> tuple[Array, Any]:
            return purepen.critic_loss(
                critic, params, real, fake, loss=loss, kind=self.settings.kind, weight=weight, key=key
            )

        grads, stats = jax.grad(objective, has_aux=True)(state.critic.params)
        state = state._replace(critic=state.critic.updated(self.critic_optimizer, grads), key=next_key)
        return state, jnp.concatenate(jax.tree.leaves(stats.gradient_norms))

    def _update_generator(self, state: State, real: Array, latents: Array) -> State:
        name = self.settings.objective.loss

        def objective(params: Params) -> Array:
            scores = critic(state.critic.params, generator(params, latents))
            if name == "relativistic":
                scores = scores - critic(state.critic.params, real)
            return jnp.mean(-scores if name == "wasserstein" else jax.nn.softplus(-scores))

        grads = jax.grad(objective)(state.generator.params)
        return state._replace(generator=state.generator.updated(self.generator_optimizer, grads))

    def generate(self, latents: Floats) -> Floats:
        return np.asarray(jax.jit(generator)(self.state.generator.params, latents))

    def device_bytes(self) -> int | None:
        return (self.device.memory_stats() or {}).get("bytes_in_use")
