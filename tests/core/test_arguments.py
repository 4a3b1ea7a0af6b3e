"""`detach_args` and `fake_kwargs`: what follows `x` in the critic's call."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import purepen
from purepen._torch import arrays
from tests.core import routes
from tests.core.routes import draw, namespace, over
from tests.torch.critics.checks import assert_same


def critic(w, x, text, *, gain, style):
    return (namespace(x).tanh(x @ w + style) * text).sum(1) * gain


def problem():
    learned = {"w": draw(3, 5), "table": draw(4, 5), "gain": draw(()), "style": draw(6, 5)}
    return learned, draw(6, 3), draw(6, 3), torch.randint(4, (2, 6)), torch.rand(6, dtype=torch.float64)


def conditions(p, labels):
    return [
        ((p["table"][own],), {"gain": p["gain"] * 2, "style": p["style"] * sign})
        for own, sign in zip(labels, (1, -1), strict=True)
    ]


def by_hand(p, real, fake, labels, alpha):
    on_real, on_fake = (lambda x, c=c: critic(p["w"], x, *c[0], **c[1]) for c in conditions(p, labels))
    _, gradient = routes.input_gradient(on_real, torch.lerp(fake, real, alpha[:, None]))
    return on_fake(fake).mean() - on_real(real).mean() + ((gradient.norm(dim=1) - 1) ** 2).mean(), ()


def ours(p, real, fake, labels, alpha, **options):
    (args, kwargs), (fake_args, fake_kwargs) = conditions(p, labels)
    options |= {"args": args, "kwargs": kwargs, "fake_args": fake_args, "fake_kwargs": fake_kwargs}
    return purepen.critic_loss(critic, p["w"], real, fake, alpha=alpha, **options)[0], ()


@over(routes.ALL, but=["torch.func, oracle"])  # which takes a 0-d tensor for a closed-over one
def test_the_gradient_reaches_learned_conditions(route):
    given = problem()
    assert_same(route(ours, *given), routes.by_hand(by_hand, *given))


@over({name: routes.ALL[name] for name in ("default", "JAX")})
def test_or_they_are_constants(route):
    given = problem()
    value, gradients, _ = routes.by_hand(by_hand, *given)
    expected = {name: gradient * (name == "w") for name, gradient in gradients.items()}
    assert_same(route(lambda *args: ours(*args, detach_args=True), *given), (value, expected, ()))


@over(routes.ALL)
def test_it_reaches_a_learned_mask_alpha_and_weight(route):
    def score(w, x):
        return namespace(x).tanh(x @ w)

    def penalty(p, real, fake, **options):
        learned = {name: p[name] for name in ("mask", "alpha", "weight")}
        return purepen.penalty(score, p["w"], real, fake, kind="zero-gp", **learned, **options), ()

    def textbook(p, real, fake):
        mixed = torch.lerp(fake, real, p["alpha"][:, None])
        _, gradient = routes.input_gradient(lambda x: score(p["w"], x), mixed)
        return p["weight"] * (gradient * p["mask"]).square().sum(1).mean(), ()

    given = {"w": draw(3), "mask": draw(3), "alpha": draw(6), "weight": draw(())}, draw(6, 3), draw(6, 3)
    assert_same(route(penalty, *given), routes.by_hand(textbook, *given))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_projection_critic_trains_its_encoder_when_the_passes_merge(reduction, monkeypatch):
    monkeypatch.setattr(arrays, "SMALL", 0)
    model = nn.ModuleList([nn.Linear(3, 5), nn.Embedding(4, 5)]).double()
    (real, fake), labels = draw(2, 6, 3), torch.randint(4, (6,))

    def project(model, x, text):
        return (model[0](x).relu() * text).sum(1)

    scores, gradient = routes.input_gradient(lambda x: project(model, x, model[1](labels)), real)
    expected = F.softplus(
        project(model, fake, model[1](labels)) - scores, threshold=40
    ) + gradient.square().sum(1)
    options = {"loss": "relativistic", "kind": "r1", "reduction": reduction}
    value, _ = purepen.critic_loss(project, model, real, fake, args=(model[1](labels),), **options)
    assert_same(*(torch.autograd.grad(total.mean(), list(model.parameters())) for total in (value, expected)))


def test_path_length_reaches_them_too():
    w, latents, style, noise = draw(3, 4), draw(6, 3), draw(6, 4).requires_grad_(), draw(6, 4)
    options = {"noise": noise}
    passed = purepen.path_length(
        lambda w, z, s: (z @ w * s).tanh(), w, latents, 0.0, args=(style,), **options
    )
    closed = purepen.path_length(lambda w, z: (z @ w * style).tanh(), w, latents, 0.0, **options)
    assert_same(*(torch.autograd.grad(value, style) for value, _ in (passed, closed)))


@pytest.mark.parametrize("option", [{"detach_args": None}, {"fake_kwargs": (1,)}], ids=str)
def test_bad_options(option):
    with pytest.raises(TypeError, match=f"{next(iter(option))} must"):
        purepen.penalty(nn.Linear(3, 1).double(), None, draw(6, 3), draw(6, 3), **option)
