"""What `purepen check` says of JAX critics."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
import torch
from flax import linen, nnx

import purepen
from purepen._cli.check import stages
from purepen._cli.check.inputs import Input
from purepen._cli.check.jax_textbook import textbook_penalty
from purepen._cli.check.loading import load_critic
from purepen._cli.check.results import Subject, as_text
from purepen._cli.check.trial import prepare
from purepen._cli.check.worker import critic_of, examine
from purepen._cli.usage import CommandError
from purepen._core.kinds import KINDS

WEIGHT = [3.0, 4.0]


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.weight, self.dropout = nnx.Param(jnp.array(WEIGHT)), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, y):
        return {"features": x, "logits": x @ self.weight[...] + self.dropout(y.sum(1))}


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x, y):
        weight = self.param("weight", lambda key: jnp.array(WEIGHT))
        return {"features": x, "logits": x @ weight + linen.Dropout(0.5, deterministic=False)(y.sum(1))}


class Equinox(eqx.Module):
    weight: jax.Array
    dropout: eqx.nn.Dropout

    def __init__(self, key):
        self.weight, self.dropout = jnp.array(WEIGHT), eqx.nn.Dropout(0.5)

    def __call__(self, x, y, *, key):
        assert x.ndim == 1
        return {"features": x, "logits": x @ self.weight + self.dropout(y.sum(), key=key)}


class Batched(eqx.Module):
    weight: jax.Array = eqx.field(default_factory=lambda: jnp.array(WEIGHT))

    def __call__(self, x, y):
        return {"features": x, "logits": x @ self.weight + y.sum(1)}


def pair():
    return lambda p, x, y: {"features": x, "logits": x @ p["w"] + y.sum(1)}, {"w": jnp.array(WEIGHT)}


class Normalised(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(1)(jnp.tanh(linen.BatchNorm(use_running_average=False)(x)))


@jax.custom_jvp
def slightly_off(x):
    return jnp.tanh(x)


slightly_off.defjvp(lambda x, t: (jnp.tanh(x[0]), 1.001 * t[0] * (1 - jnp.tanh(x[0]) ** 2)))
SUBJECT = Subject("model.py:critic", (4, 2), "wgan-gp", "cpu")


def trial(model, **changes):
    subject = SUBJECT._replace(**{"device": torch.get_default_device().type, **changes})
    return prepare(critic_of(model, subject.device), subject)


@pytest.fixture(autouse=True)
def _briefly(monkeypatch):
    monkeypatch.setattr(stages, "TIMING_SECONDS", 0)


@pytest.mark.parametrize("name", ["Nnx", "Linen", "Equinox", "Batched", "pair"])
def test_a_linear_critic_has_known_figures(name, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    model = load_critic(f"{__name__}:{name}")
    results = dict(examine(trial(model, inputs=(Input("--one-hot", None, (3,)),), score="logits")))
    assert [result.status for result in results.values()] == [*["ok"] * 4, "skipped", "ok", "ok"], results
    assert results["critic"].figures == {"parameters": 2, "training": None, "framework": "jax"}
    assert results["penalty"].figures == pytest.approx({"value": 16})
    assert results["norms"].figures == pytest.approx({"min": 5, "median": 5, "max": 5})
    assert results["interaction"].figures == {"interact": False}
    assert results["cost"].figures["seconds"].keys() == {"purepen", "textbook"}
    assert min(results["cost"].figures["peak_bytes"].values()) > 0
    assert "torch oracle" in as_text(SUBJECT, results)


def test_batch_norm_in_training_mode_is_a_finding():
    result = stages.interaction(trial(Normalised()))
    assert (result.status, result.figures) == ("finding", {"interact": True, "batch_norm": True})


def test_a_gradient_that_is_not_finite_is_named():
    params = {"fine": jnp.ones(2), "layer": {"root": jnp.zeros(2)}}
    result = stages.penalty(trial((lambda p, x: x @ (p["fine"] + jnp.sqrt(p["layer"]["root"])), params)))
    assert (result.status, result.summary) == ("finding", "has a gradient that is not finite in layer.root")


def test_the_oracle_names_a_wrong_rule():
    result = stages.oracle(trial((lambda w, x: slightly_off(x * w).sum(1), jnp.ones(2))))
    assert result.status == "finding"
    assert "slightly_off" in result.summary


def test_a_missing_device_is_bad_usage():
    with pytest.raises(CommandError, match="JAX cannot use the device 'abacus'"):
        trial(pair(), device="abacus")


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", KINDS)
def test_the_textbook_computes_the_same_penalty(name):
    """Those that draw noise draw their own, so they agree on average, and where the gradient is constant."""
    kind, key = purepen.Kind.named(name), jax.random.key(0)
    (real, fake), alpha = jax.random.normal(key, (2, 20_000, 2)), jnp.linspace(0, 1, 20_000)
    activation = (lambda y: y) if name in ("dragan", "approx-r1") else jnp.tanh
    expected = purepen.penalty(
        lambda w, x: activation(x @ w), jnp.array(WEIGHT), real, fake, kind=kind, alpha=alpha, key=0
    )
    found = textbook_penalty(lambda x: activation(x @ jnp.array(WEIGHT)), real, fake, alpha, kind, key)
    assert found.item() == pytest.approx(expected.item(), rel=0.05 if name == "approx-r1" else 1e-12)
