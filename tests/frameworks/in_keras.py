"""Run by `test_keras.py` once for each backend, since Keras keeps to the one that it starts with."""

import warnings

import keras
import numpy as np
from keras import layers

import purepen
from tests.docs.test_docs import blocks

BATCHES = np.random.default_rng(0).normal(size=(10, 2, 8, 4)).astype(np.float32)


def make():
    keras.utils.set_random_seed(0)
    first = layers.Dense(6)
    first = layers.SpectralNormalization(first) if keras.backend.backend() == "torch" else first
    middle = layers.BatchNormalization(), layers.Activation("tanh"), layers.Dropout(0.3, seed=1)
    return keras.Sequential(
        [keras.Input((4,)), layers.GaussianNoise(0.1, seed=2), first, *middle, layers.Dense(1)]
    )


def check(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(*map(keras.ops.convert_to_numpy, (a, b)), rtol=1e-4, atol=1e-5)


def on_torch():
    import torch

    critic, twin = make(), make()
    for real, fake in keras.ops.convert_to_tensor(BATCHES):
        total, _ = purepen.critic_loss(critic, None, real, fake, kind="r1", kwargs={"training": True})
        total.backward()
        scores = twin(x := real.clone().requires_grad_(), training=True)
        (gradient,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        (gradient.square().sum(1).mean() - scores.mean()).backward()  # before the kernel is rewritten
        twin(fake, training=True).mean().backward()
        for model in critic, twin:
            for weight in model.trainable_weights:
                weight.assign_sub(0.05 * weight.value.grad)
            model.zero_grad()
        check(critic.variables, twin.variables)


def on_jax():
    import jax

    critic, (real, fake) = make(), BATCHES[0]
    params, state = (
        [v.value for v in part] for part in (critic.trainable_variables, critic.non_trainable_variables)
    )

    def critic_fn(params, x):
        return critic.stateless_call(params, state, x, training=True)

    def by_hand(params):
        gradient = jax.grad(lambda x: critic_fn(params, x)[0].sum())(real)
        (on_real, new), (on_fake, _) = critic_fn(params, real), critic_fn(params, fake)
        return (gradient**2).sum(1).mean() + on_fake.mean() - on_real.mean(), new

    def ours(params):
        options = {"score": lambda out: out[0], "extra": lambda real, fake: (jax.numpy.zeros(()), real[1])}
        total, stats = purepen.critic_loss(critic_fn, params, real, fake, kind="r1", **options)
        return total, stats.aux

    check(*(jax.tree.leaves(jax.jit(jax.grad(fn, has_aux=True))(params)) for fn in (ours, by_hand)))


with warnings.catch_warnings(record=True) as said:
    warnings.simplefilter("always")
    {"torch": on_torch, "jax": on_jax}[keras.backend.backend()]()
assert any("batch norm" in str(warning.message) for warning in said)
(recipe,) = blocks("frameworks.md", f"python keras-{keras.backend.backend()}")
exec(recipe, {})
print("equal")
