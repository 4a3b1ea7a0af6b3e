"""Eight Gaussians (Gulrajani et al. 2017), learnt by WGAN-GP and by R3GAN's loss with R1 + R2.

The data is the original's. The networks are narrower and the training far shorter, at a higher rate.

    python examples/gaussians.py [picture.png]
"""

import functools
import itertools
import sys
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from matplotlib.figure import Figure

import purepen

ANGLES = np.arange(8) * np.pi / 4
CENTRES = 2 * np.stack([np.cos(ANGLES), np.sin(ANGLES)], 1) / 1.414
SIGMA = 0.02 / 1.414
WIDTH, BATCH = 64, 256

Params = list[tuple[Array, Array]]
Player = tuple[Params, Any]


class Method(NamedTuple):
    loss: Literal["wasserstein", "relativistic"]
    kind: str
    weight: float
    critic_steps: int
    steps: int
    learning_rate: float
    betas: tuple[float, float]


METHODS = {
    "WGAN-GP": Method("wasserstein", "wgan-gp", 0.1, 5, 5000, 1e-3, (0.5, 0.9)),
    "R3GAN": Method("relativistic", "r1+r2", 0.05, 1, 10_000, 2e-3, (0.0, 0.99)),
}


def initial(key: Array, outputs: int) -> Params:
    shapes = itertools.pairwise((2, WIDTH, WIDTH, WIDTH, outputs))
    draw = jax.nn.initializers.he_uniform()
    return [(draw(jax.random.fold_in(key, n), shape), jnp.zeros(shape[1])) for n, shape in enumerate(shapes)]


def mlp(params: Params, x: Array) -> Array:
    for weight, bias in params[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ params[-1][0] + params[-1][1]


def batch(key: Array) -> tuple[Array, Array]:
    """Real points, and latents."""
    mode_key, noise_key = jax.random.split(key)
    noise, latents = jax.random.normal(noise_key, (2, BATCH, 2))
    return jax.random.choice(mode_key, CENTRES, (BATCH,)) + SIGMA * noise, latents


@functools.partial(jax.jit, static_argnums=0)
def train(method: Method, seed: int) -> Array:
    """10,000 points from a generator trained by `method`."""
    d_adam, g_adam = (
        optax.adam(optax.linear_schedule(method.learning_rate, 0, updates * method.steps), *method.betas)
        for updates in (method.critic_steps, 1)
    )

    def critic_loss(d: Params, g: Params, key: Array) -> Array:
        data_key, key = jax.random.split(key)
        real, latents = batch(data_key)
        return purepen.critic_loss(
            mlp, d, real, mlp(g, latents), loss=method.loss, kind=method.kind, weight=method.weight, key=key
        )[0]

    def generator_loss(g: Params, d: Params, key: Array) -> Array:
        real, latents = batch(key)
        scores = mlp(d, mlp(g, latents))
        return jnp.mean(-scores if method.loss == "wasserstein" else jax.nn.softplus(mlp(d, real) - scores))

    def descend(loss: Any, adam: Any, player: Player, other: Player, key: Array) -> Player:
        updates, state = adam.update(jax.grad(loss)(player[0], other[0], key), player[1])
        return optax.apply_updates(player[0], updates), state

    def step(players: tuple[Player, Player], keys: Array) -> tuple[tuple[Player, Player], None]:
        d, g = players
        d, _ = jax.lax.scan(lambda d, key: (descend(critic_loss, d_adam, d, g, key), None), d, keys[1:])
        return (d, descend(generator_loss, g_adam, g, d, keys[0])), None

    d_key, g_key, train_key, sample_key = jax.random.split(jax.random.key(seed), 4)
    d, g = initial(d_key, 1), initial(g_key, 2)
    keys = jax.random.split(train_key, (method.steps, method.critic_steps + 1))
    (_, (g, _)), _ = jax.lax.scan(step, ((d, d_adam.init(d)), (g, g_adam.init(g))), keys)
    return mlp(g, jax.random.normal(sample_key, (10_000, 2)))


def shares(points: Any, radius: float = 3 * SIGMA) -> Any:
    """The share of the points within `radius` of each centre."""
    return (np.linalg.norm(np.asarray(points)[:, None] - CENTRES, axis=2) < radius).mean(0)


def main(path: Path, methods: dict[str, Method] = METHODS, seeds: int = 3) -> list[Any]:
    samples = []
    figure = Figure(figsize=(8, 5.6), layout="constrained")
    panels = figure.subplots(len(methods), seeds, sharex=True, sharey=True, squeeze=False).flat
    for axes, (name, seed) in zip(panels, itertools.product(methods, range(seeds)), strict=True):
        points = np.asarray(train(methods[name], seed))
        samples.append(points)
        tight, loose = shares(points), shares(points, 0.1)
        modes = (tight >= 0.01).sum()
        print(
            f"{name}, seed {seed}: {modes} modes, {tight.sum():.0%} within 3 sigma, {loose.sum():.0%} within "
            f"0.1, where a mode has {loose.min():.1%} to {loose.max():.1%}",
            flush=True,
        )
        axes.scatter(*CENTRES.T, s=250, facecolors="none", edgecolors="C1")
        axes.scatter(*points[:2000].T, s=3, alpha=0.4, linewidths=0)
        axes.set(title=f"{name}, seed {seed}: {modes} modes", xlim=(-2, 2), ylim=(-2, 2), aspect="equal")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    return samples


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "out/gaussians.png"))
