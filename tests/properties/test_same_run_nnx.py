"""The rule in JAX: an NNX model trained by optax with purepen ends as it does with plain `jax.grad`."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import purepen
from tests.properties.checks import assert_agree, examples
from tests.properties.layers import pick

STEPS, BATCH, WIDTH = 4, 6, 4
WIDE = {"param_dtype": jnp.float64}


class Counter(nnx.Module):
    def __init__(self, rngs):
        self.passes = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.passes[...] += 1
        return x * (1 + self.passes[...] / 50)


def linear(rngs, inputs=WIDTH, outputs=WIDTH):
    return nnx.Linear(inputs, outputs, rngs=rngs, **WIDE)


LAYERS = {
    "linear": linear,
    "spectral norm": lambda rngs: nnx.SpectralNorm(linear(rngs), rngs=rngs, **WIDE),
    "counter": Counter,
    "batch norm": lambda rngs: nnx.BatchNorm(WIDTH, rngs=rngs, **WIDE),
    "dropout": lambda rngs: nnx.Dropout(0.3, rngs=rngs),
}
OPTIMISERS = {
    "adamw": optax.adamw(0.01, eps=1e-2, weight_decay=0.1),
    "sgd": optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.003, 0.9)),
}
TRAINED = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("frozen")))
ROUTES = {
    "default": {},
    "chunks": {"chunk_size": 4},
    "vmap": {"method": "vmap"},
    "oracle": {"backend": "torch"},
}


class Critic(nnx.Module):
    def __init__(self, layers, rngs):
        self.frozen, self.unused, self.head = linear(rngs, 3), linear(rngs), linear(rngs, outputs=1)
        self.body = nnx.List(LAYERS[name](rngs) for name in layers)
        self.gate, self.balance = linear(rngs), nnx.Variable(jnp.zeros(()))

    def __call__(self, x, condition):
        h = self.frozen(x) + condition
        for layer in self.body:
            h = jnp.tanh(layer(h))
        self.balance[...] = (self.gate(h) ** 2).mean()
        return self.head(h)[:, 0]


class Model(nnx.Module):
    def __init__(self, layers, seed):
        rngs = nnx.Rngs(seed)
        self.critic, self.condition = Critic(layers, rngs), nnx.Embed(3, WIDTH, rngs=rngs, **WIDE)
        # With a weak type, a gradient could take the float32 of MultiSteps' accumulator.
        self.mask = nnx.Param(jnp.full(3, 0.8, jnp.float64))
        self.alpha = nnx.Param(jnp.linspace(0.1, 0.9, BATCH))

    def stored(self, *outputs):
        return self.critic.balance[...]

    def eikonal(self, output, gradient):
        return (output**2).mean() + (((gradient**2).sum(1) - 1) ** 2).mean() + self.stored()


def by_hand(model, function, kind, real, fake, labels):
    def forward(x):
        def total(x, critic):
            scores = critic(x, model.condition(labels))
            return scores.sum(), scores

        gradient, scores = nnx.grad(total, has_aux=True)(x, model.critic)
        return scores, gradient * model.mask[...]

    if function == "gradient_loss":
        return model.eikonal(*forward(real))
    (on_real, gradient), (on_fake, _) = forward(real), forward(fake)
    penalty = (gradient**2).sum(1).mean() if kind == "r1" else 0
    if kind == "wgan-gp":
        alpha = model.alpha[...][:, None]
        squares = (forward(alpha * real + (1 - alpha) * fake)[1] ** 2).sum(1)
        penalty = ((jnp.sqrt(squares.clip(1e-37)) - 1) ** 2).mean()  # dropout can zero a whole gradient
    return jax.nn.softplus(on_fake - on_real).mean() + penalty + model.stored()


def with_purepen(route):
    def total(model, function, kind, real, fake, labels):
        options = {"args": (model.condition(labels),), "mask": model.mask[...], **ROUTES[route]}
        if function == "gradient_loss":
            return purepen.gradient_loss(model.critic, None, real, loss=model.eikonal, **options)[0]
        options |= {"loss": "relativistic", "kind": kind, "alpha": model.alpha[...], "extra": model.stored}
        return purepen.critic_loss(model.critic, None, real, fake, **options)[0]

    return total


def train(total, layers, function, kind, lazy, accumulated, optimiser, seed):
    model = Model(layers, seed)
    nnx.update(model, jax.tree.map(lambda leaf: leaf.astype(float), nnx.state(model, nnx.BatchStat)))
    optimiser = nnx.Optimizer(model, optax.MultiSteps(OPTIMISERS[optimiser], accumulated), wrt=TRAINED)

    @nnx.jit(static_argnums=2)
    def step(model, optimiser, kind, *data):
        optimiser.update(
            model, nnx.grad(total, argnums=nnx.DiffState(0, TRAINED))(model, function, kind, *data)
        )

    for number, key in enumerate(jax.random.split(jax.random.key(seed), STEPS)):
        data = *jax.random.normal(key, (2, BATCH, 3)), jax.random.randint(key, (BATCH,), 0, 3)
        step(model, optimiser, None if lazy and number % 2 else kind, *data)
    states = {"model": nnx.state(model, nnx.Not(nnx.RngKey)), "optimiser": nnx.state(optimiser)}
    return jax.tree.map(lambda leaf: leaf.astype(float), {n: nnx.to_pure_dict(s) for n, s in states.items()})


@st.composite
def plans(draw, route):
    """A split batch has other dropout masks, and no batch norm."""
    names = list(LAYERS)[: 3 if route in ("chunks", "vmap") else None]
    return {
        "layers": [pick(draw, *names) for _ in range(3)],
        "function": pick(draw, "critic_loss", "critic_loss", "gradient_loss"),
        "kind": pick(draw, "r1", "wgan-gp"),
        "lazy": pick(draw, False, True),
        "accumulated": pick(draw, 1, 2),
        "optimiser": pick(draw, *OPTIMISERS),
        "seed": draw(st.integers(0, 2**16)),
    }


@pytest.mark.parametrize(("route", "count"), [("default", 6), ("chunks", 2), ("vmap", 2), ("oracle", 2)])
def test_the_run_is_the_hand_written_one(x64, route, count):
    @examples(count)
    @given(plans(route))
    def check(plan):
        assert_agree(train(with_purepen(route), **plan), train(by_hand, **plan))

    check()
