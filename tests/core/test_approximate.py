"""`approx-r1`: the caller's noise, each score by itself, frozen backbones, host draws and half precision."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import purepen
from tests.core import routes
from tests.core.routes import draw, namespace, over
from tests.memory import peak_of
from tests.torch.critics.checks import assert_same

SCALE = 0.1
KIND = purepen.Kind.named("approx-r1", noise=SCALE)


def heads(w, x):
    return [namespace(x).tanh(x @ w), namespace(x).sin(x @ w[:, 0])]


@pytest.mark.parametrize("per_score", [False, True])
@over(routes.ALL)
def test_with_the_callers_noise_it_is_the_formula(route, per_score):
    def ours(p, x, **options):
        kind = purepen.Kind.named("approx-r1", noise=SCALE, per_score=per_score)
        return purepen.penalty(heads, p["w"], x, kind=kind, noise=p["noise"], score=list, **options), ()

    def by_hand(p, x):
        after, before = (torch.column_stack(heads(p["w"], at)) for at in (x + SCALE * p["noise"], x))
        slopes = (after - before) / SCALE
        return (slopes if per_score else slopes.sum(1)).square().mean(), ()

    given = {"w": draw(3, 4), "noise": draw(6, 3)}, draw(6, 3)
    assert_same(route(ours, *given), routes.by_hand(by_hand, *given))


def test_without_a_key_it_draws_what_randn_like_would():
    critic, x = nn.Linear(3, 1).double(), draw(6, 3)
    with torch.random.fork_rng():
        noise = torch.randn_like(x)
    assert_same(*(purepen.penalty(critic, None, x, kind=KIND, noise=given) for given in (None, noise)))


def test_the_other_functions_take_the_noise():
    w, x, noise = draw(3, 4), draw(6, 3), draw(6, 3)
    options = {"kind": KIND, "noise": noise, "score": list}
    value, gradient = purepen.value_and_grad(heads, w, x, **options)
    assert_same(purepen.critic_loss(heads, w, x, x, **options)[1].penalty, value)
    assert_same(purepen.per_sample_grads(heads, w, x, **options).mean(0), gradient)
    assert purepen.crosscheck(heads, w, x, **options).ok


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"noise": 0.1}, r"Kind.named\(..., noise=0.1\)"),
        ({"noise": torch.zeros(6, 1)}, r"real's shape \(6, 3\)"),
        ({"noise": torch.zeros(6, 3), "kind": "dragan"}, "uniform noise"),
    ],
)
def test_bad_noise(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        purepen.penalty(nn.Linear(3, 1), None, torch.randn(6, 3), **{"kind": KIND} | options)


def test_per_score_is_only_for_a_difference():
    with pytest.raises(ValueError, match="per_score"):
        purepen.Kind.named("r1", per_score=True)


@over(routes.ALL)
def test_the_backbone_need_not_be_differentiable(route):
    def critic(w, x):
        if isinstance(x, torch.Tensor):
            with torch.no_grad():
                x = x.sin()
            return x @ w
        return jax.lax.stop_gradient(jnp.sin(x)) @ w

    def ours(w, real, fake, noise, **options):
        return purepen.critic_loss(critic, w, real, fake, kind=KIND, noise=noise, **options)[0], ()

    def by_hand(w, real, fake, noise):
        slopes = (critic(w, real + SCALE * noise) - critic(w, real)) / SCALE
        return (critic(w, fake) - critic(w, real) + slopes.square()).mean(), ()

    given = draw(3), *draw(3, 6, 3)
    assert_same(route(ours, *given), routes.by_hand(by_hand, *given))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kind", [KIND, None])
def test_a_frozen_backbone_keeps_no_activations(kind, dtype):
    def peak(depth):
        body = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.SiLU()) for _ in range(depth)))
        critic = nn.Sequential(body.requires_grad_(False), nn.Linear(16, 1)).to(dtype)
        x = torch.randn(4096, 16, dtype=dtype)
        return peak_of(lambda: purepen.critic_loss(critic, None, x, x, kind=kind)[0], critic)

    assert peak(20) < 1.1 * peak(2)


def _flipping(coin):
    return lambda w, x: (x[:, [1, 0]] if coin() < 0.5 else x) @ w


@pytest.mark.parametrize("coin", [np.random.random, random.random], ids=["numpy", "python"])
@pytest.mark.parametrize("framework", ["torch", "jax", "jax, untraceable"])
def test_both_passes_toss_the_same_coin(framework, coin):
    def critic(w, x):
        return _flipping(coin)(w, x if framework != "jax, untraceable" or x[0, 0] else -x)

    array = torch.tensor if framework == "torch" else jnp.array
    w, x, noise = array([1.0, 0.0]), array([[9.0, -9.0]]), array([[1.0, 2.0]])
    found = {round(float(purepen.penalty(critic, w, x, kind=KIND, noise=noise))) for _ in range(40)}
    assert found == {1, 4}


def test_a_coin_of_the_critics_own_is_never_silently_wrong():
    critic, found = _flipping(np.random.default_rng(0).random), set()
    w, x, noise = torch.tensor([1.0, 0.0]), torch.tensor([[9.0, -9.0]]), torch.tensor([[1.0, 2.0]])
    for _ in range(300):
        try:
            found.add(round(float(purepen.penalty(critic, w, x, kind=KIND, noise=noise))))
        except purepen.UnsupportedCritic:
            found.add("refused")
    assert found == {1, 4, "refused"}


def test_a_cache_or_a_branch_on_the_data_is_no_coin():
    table = functools.cache(lambda rows: torch.arange(rows).cos())
    w, x, noise = torch.ones(()), torch.zeros(7), torch.ones(7)
    cached = purepen.penalty(lambda w, x: w * x + table(len(x)), w, x, kind=KIND, noise=noise, chunk_size=5)
    branching = purepen.penalty(lambda w, x: w * x if x.any() else x, w, x, kind=KIND, noise=noise)
    assert [cached.item(), branching.item()] == pytest.approx([1, 1], rel=1e-4)


@pytest.mark.parametrize("half", ["bfloat16", "float16"])
@over(routes.ALL)
def test_half_precision_refuses_the_default_scale_and_uses_a_chosen_one(route, half):
    def critic(w, x):
        if isinstance(x, torch.Tensor):
            return x.to(getattr(torch, half)).to(w.dtype) @ w
        return x.astype(half).astype(w.dtype) @ w

    def ours(scale):
        kind = purepen.Kind.named("approx-r1", noise=scale)
        return lambda w, x, **options: (purepen.penalty(critic, w, x, kind=kind, noise=x + 1, **options), ())

    given = torch.ones(3).double(), torch.zeros(6, 3).double()
    with pytest.raises(ValueError, match=r"default noise scale, 0\.01"):
        route(ours(None), *given)
    assert route(ours(0.01), *given)[0].item() == pytest.approx(9, rel=1e-2)
