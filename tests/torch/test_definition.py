"""`definition.py` is what `method="vmap"` and `per_sample_grads` run, and what the faster engines equal."""

from unittest import mock

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch.func import functional_call

import purepen
from purepen._jax import definition as in_jax
from purepen._torch import arrays, definition
from tests.torch.critics.checks import assert_same

KIND = purepen.Kind(points="real")


def two_sided(gradients, scores):
    return ((gradients**2).reshape(len(gradients), -1).sum(1) ** 0.5 - 1) ** 2


def defined(critic, x):
    def penalty(params):
        return definition.penalties(
            lambda x: (functional_call(critic, params, x), ()), two_sided, x[:, None]
        ).mean(), ()

    value, pullback, _ = definition.value_and_pullback(penalty, dict(critic.named_parameters()))
    return value, pullback(torch.ones_like(value))[0]


def convolutional(activation):
    return nn.Sequential(
        nn.Conv2d(2, 3, 3), activation, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(12, 1)
    ).double()


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.LeakyReLU(0.2), nn.ReLU(inplace=True)], ids=str)
@pytest.mark.parametrize("size", [0, arrays.SMALL], ids=["large", "small"])
@pytest.mark.parametrize("options", [{}, {"method": "vmap"}, {"chunk_size": 2}, {"backend": "jax"}], ids=str)
def test_each_engine_equals_the_definition(options, size, activation, monkeypatch):
    monkeypatch.setattr(arrays, "SMALL", size)
    critic, x = convolutional(activation), torch.randn(5, 2, 6, 6, dtype=torch.float64)
    value, gradients = defined(critic, x)
    assert_same(purepen.value_and_grad(critic, None, x, kind=KIND, **options), (value, gradients))
    # With one batch on both sides this loss is zero, so the merged pass must give the penalty alone.
    total, _ = purepen.critic_loss(critic, None, x, x, kind=KIND, loss="wasserstein", **options)
    assert_same([total, *torch.autograd.grad(total, list(critic.parameters()))], [value, *gradients.values()])


def test_the_compiled_engine_equals_the_definition():
    critic, x = convolutional(nn.SiLU()), torch.randn(5, 2, 6, 6, dtype=torch.float64)
    assert_same(purepen.value_and_grad(critic, None, x, kind=KIND, compile=True), defined(critic, x))


def test_vmap_and_per_sample_grads_run_the_definition(monkeypatch):
    critic, x = convolutional(nn.SiLU()), torch.randn(5, 2, 6, 6, dtype=torch.float64)
    expected = defined(critic, x)
    for name in ("penalties", "per_sample_grads"):
        monkeypatch.setattr(definition, name, mock.Mock(wraps=getattr(definition, name)))
    assert_same(purepen.value_and_grad(critic, None, x, kind=KIND, method="vmap"), expected)
    assert definition.penalties.call_count == 1
    rows = purepen.per_sample_grads(critic, None, x, kind=KIND)
    assert definition.per_sample_grads.call_count == 1
    assert_same({name: row.mean(0) for name, row in rows.items()}, expected[1])


def test_the_two_definitions_agree(x64):
    w, x = torch.randn(3, 4, dtype=torch.float64), torch.randn(5, 3, dtype=torch.float64)

    def per_sample(module, sin, w, x):
        def penalty(w, one):
            return module.penalties(lambda x: (sin(x @ w), ()), two_sided, one[None]).sum()

        return module.per_sample_grads(penalty, w, x).tolist()

    theirs = per_sample(in_jax, jnp.sin, *jax.tree.map(lambda t: jnp.array(t.tolist()), (w, x)))
    assert_same(per_sample(definition, torch.sin, w, x), theirs)
