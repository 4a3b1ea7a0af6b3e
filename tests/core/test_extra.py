"""`extra`: a further loss on all that the critic returned, from the same passes."""

import copy
import dataclasses
import pickle
import types

import jax
import jax.numpy as jnp
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import purepen
from purepen._torch import arrays
from tests.core import routes
from tests.core.routes import draw, namespace, over
from tests.torch.critics.checks import assert_same, unchanged


def critic(p, x):
    h = namespace(x).tanh(x @ p["body"])
    classes = h @ p["classes"]
    return {
        "logit": h @ p["head"],
        "classes": classes,
        "best": classes.argmax(1),
        "size": (h**2).mean(),
        "tag": "D",
    }


def logit(output):
    return output["logit"]


def parameters():
    return {"body": draw(3, 5), "head": draw(5), "classes": draw(5, 4), "scale": draw(())}


def auxiliary(scale):
    def extra(real, fake):
        assert real["tag"] == "D"
        matching = ((real["classes"].mean(0) - fake["classes"].mean(0)) ** 2).sum()
        return scale * matching + real["size"] * fake["size"], {"best": real["best"], "matching": matching}

    return extra


def total_by_hand(p, real, fake):
    of_real, gradient = routes.input_gradient(lambda x: critic(p, x), real, logit)
    of_fake = critic(p, fake)
    extra, aux = auxiliary(p["scale"])(of_real, of_fake)
    loss = F.softplus(-logit(of_real), threshold=40).mean() + F.softplus(logit(of_fake), threshold=40).mean()
    return loss + 3 * gradient.square().sum(1).mean() + extra, jax.tree.map(torch.detach, (extra, aux))


def total(p, real, fake, **options):
    options = {"loss": "logistic", "kind": "r1", "weight": 3.0, "score": logit} | options
    value, stats = purepen.critic_loss(critic, p, real, fake, extra=auxiliary(p["scale"]), **options)
    return value, (stats.extra, stats.aux)


@over(routes.ALL, but=["torch.func, oracle"])  # which refuses what a function closes over
def test_it_equals_the_hand_written_step(route):
    problem = parameters(), draw(6, 3), draw(7, 3)
    assert_same(route(total, *problem), routes.by_hand(total_by_hand, *problem))


@over(routes.ALL, but=["torch.func", "torch.func, oracle", "chunks, torch.func"])
def test_one_value_a_sample_has_the_same_mean(route):
    problem = parameters(), draw(6, 3), draw(6, 3)
    values, *rest = route(lambda *args, **options: total(*args, reduction="none", **options), *problem)
    assert values.shape == (6,)
    assert_same((values.mean(), *rest), routes.by_hand(total_by_hand, *problem))


@over({name: routes.ALL[name] for name in ("default", "chunks", "JAX")})
def test_with_a_difference(route):
    problem = parameters(), draw(6, 3), draw(6, 3)
    found = route(lambda *args, **options: total(*args, second_derivative="difference", **options), *problem)
    torch.testing.assert_close(found, routes.by_hand(total_by_hand, *problem), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("kind", ["wgan-gp", "r1+r2", "approx-r1", "max-gp", None])
@pytest.mark.parametrize("options", [{}, {"chunk_size": 4}, {"backend": "jax"}], ids=str)
def test_it_adds_to_any_kind_and_is_not_penalised(kind, options):
    def alone(p, real, fake):
        return auxiliary(p["scale"])(critic(p, real), critic(p, fake))[0], ()

    def without(p, real, fake):
        settings = {"loss": "logistic", "kind": kind, "weight": 3.0, "score": logit, "key": 1}
        return purepen.critic_loss(critic, p, real, fake, **settings)[0] + alone(p, real, fake)[0], ()

    problem = parameters(), draw(6, 3), draw(6, 3)
    found = routes.by_hand(lambda *args: total(*args, kind=kind, key=1, **options), *problem)
    torch.testing.assert_close(found[:2], routes.by_hand(without, *problem)[:2], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"method": "vmap"}, {"backend": "jax"}], ids=str)
def test_each_function_is_called_once_on_the_whole_batch(options):
    p, head, calls = jax.tree.map(torch.Tensor.requires_grad_, parameters()), nn.Linear(4, 1).double(), []
    running = torch.zeros((), dtype=torch.float64)

    def loss(real, fake):
        calls.append(("loss", len(real)))
        running.add_(real.detach().mean())
        return (fake - running.clone()).square().mean()

    def extra(real, fake):
        calls.append(("extra", len(fake["classes"])))
        return head(fake["classes"]).mean()

    real, fake = draw(6, 3), draw(6, 3)
    purepen.critic_loss(critic, p, real, fake, loss=loss, extra=extra, score=logit, **options)[0].backward()
    assert calls == [("loss", 6), ("extra", 6)]
    assert_same(
        (running, head.weight.grad[0]), (logit(critic(p, real)).mean(), critic(p, fake)["classes"].mean(0))
    )


def test_the_critic_is_not_run_again():
    runs = []
    counted = lambda p, x: runs.append(len(x)) or critic(p, x)  # noqa: E731
    purepen.critic_loss(
        counted, parameters(), draw(6, 3), draw(7, 3), kind="r1", score=logit, extra=auxiliary(1)
    )
    assert runs == [6, 7]


def test_a_step_with_no_loss_needs_no_fake():
    p, real = parameters(), draw(6, 3)
    extra = lambda real, fake: (real["size"], fake)  # noqa: E731
    value, stats = purepen.critic_loss(critic, p, real, loss=None, kind="r1", score=logit, extra=extra)
    assert_same(value, stats.penalty + critic(p, real)["size"])
    assert stats.aux is None


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    logit: object
    inner: object


@over({name: routes.ALL[name] for name in ("default", "vmap", "chunks", "oracle", "JAX, chunks")})
def test_an_output_may_be_a_dataclass(route):
    def recorded(p, x):
        return Record(logit(output := critic(p, x)), types.SimpleNamespace(**output))

    def through_records(p, real, fake, **options):
        extra = lambda real, fake: auxiliary(p["scale"])(vars(real.inner), vars(fake.inner))  # noqa: E731
        options |= {"loss": "logistic", "kind": "r1", "weight": 3.0, "score": lambda output: output.logit}
        value, stats = purepen.critic_loss(recorded, p, real, fake, extra=extra, **options)
        return value, (stats.extra, stats.aux)

    problem = parameters(), draw(6, 3), draw(6, 3)
    assert_same(route(through_records, *problem), routes.by_hand(total_by_hand, *problem))


OTHER_OUTPUTS = {
    "a sum": lambda h: h.sum(),
    "a product of means": lambda h: (h.mean(0) ** 2).sum(),
    "one number a unit": lambda h: h.mean(0),
    "as many units as a chunk has samples": lambda h: h.mean(0)[:4],
    "every pair": lambda h: h @ h.T,
    "a count": lambda h: (h > 0).sum(),
}


@over({name: routes.SPLIT[name] for name in ("vmap", "chunks", "JAX, vmap", "JAX, chunks")})
@pytest.mark.parametrize("other", OTHER_OUTPUTS.values(), ids=OTHER_OUTPUTS)
def test_a_split_batch_refuses_an_output_that_its_parts_do_not_give(other, route):
    def step(w, x, **options):
        both = lambda w, x: ((x @ w).sum(1), other(x @ w))  # noqa: E731
        extra = lambda real, fake: real[0].sum()  # noqa: E731
        return purepen.critic_loss(both, w, x, x, kind="r1", score=lambda out: out[0], extra=extra, **options)

    with pytest.raises(ValueError, match=r"parts of the batch|interact"):
        route(step, draw(3, 5), draw(8, 3))


def test_chunks_refuse_interaction_in_another_head():
    both = lambda w, x: (x @ w, x - x.mean(0))  # noqa: E731
    options = {
        "score": lambda out: out[0],
        "extra": lambda real, fake: real[1].square().sum(),
        "chunk_size": 4,
    }
    with pytest.raises(ValueError, match="interact"):
        purepen.critic_loss(both, draw(3), draw(8, 3), draw(8, 3), **options)


@pytest.mark.parametrize(
    ("extra", "error", "words"),
    [
        (3, TypeError, "extra must be a function"),
        (lambda real, fake: real["classes"], ValueError, "extra must return a 0-d array"),
        (lambda real, fake: 0.5, ValueError, "extra must return a 0-d array"),
        (lambda real, fake: real["best"].sum(), TypeError, "extra must return a real array"),
        (
            lambda real, fake: (real["size"], torch.distributions.Normal(real["size"], 1)),
            TypeError,
            "aux must keep",
        ),
    ],
)
def test_bad_functions(extra, error, words):
    with pytest.raises(error, match=words):
        purepen.critic_loss(critic, parameters(), draw(6, 3), draw(6, 3), score=logit, extra=extra)


def test_a_dict_without_score_is_told_its_own_key():
    with pytest.raises(ValueError, match=r"out\['logit'\]"):
        purepen.penalty(critic, parameters(), draw(6, 3), kind="r1")


@pytest.mark.parametrize("array", [torch.tensor, jnp.array], ids=["torch", "jax"])
def test_stats_is_a_record_and_a_pytree(array):
    p, x = jax.tree.map(lambda tensor: array(tensor.tolist()), (parameters(), draw(6, 3)))
    _, stats = purepen.critic_loss(critic, p, x, x, kind="r1", score=logit, extra=auxiliary(1))
    trees = torch.utils._pytree if array is torch.tensor else jax.tree_util
    for same in (
        stats._replace(loss=0),
        pickle.loads(pickle.dumps(stats)),
        trees.tree_map(lambda a: a, stats),
    ):
        assert (same.extra, same.aux["matching"]) == (stats.extra, stats.aux["matching"])
    plain = purepen.critic_loss(critic, p, x, x, kind="r1", score=logit)[1]
    assert (plain.extra, plain.aux, len(jax.tree.leaves(plain))) == (None, None, 5)


class Stashing(nn.Module):
    def __init__(self, *, checkpointed=False):
        super().__init__()
        self.body, self.head, self.balance_loss = nn.Linear(3, 8).double(), nn.Linear(8, 1).double(), 0.0
        self.checkpointed = checkpointed

    def block(self, x):
        h = self.body(x).relu()
        self.balance_loss = h.square().mean()
        return h

    def forward(self, x):
        return self.head(
            checkpoint(self.block, x, use_reentrant=False) if self.checkpointed else self.block(x)
        )


@pytest.mark.parametrize("options", [{}, {"method": "vmap"}, {"chunk_size": 4}, {"backend": "jax"}], ids=str)
def test_penalty_leaves_a_stashed_loss_to_the_users_own_pass(options):
    with unchanged(model := Stashing()):
        assert purepen.penalty(model, None, draw(6, 3), kind="r1", **options) > 0


@routes.over(routes.ALL)
@pytest.mark.parametrize("with_extra", [False, True])
def test_a_loss_may_return_aux(with_extra, route):
    def step(p, real, fake, **options):
        def loss(real, fake):
            return (fake - real).mean(), {"gap": (real - fake).max()}

        extra = (lambda real, fake: (real["logit"].mean(), fake["logit"])) if with_extra else None
        total, stats = purepen.critic_loss(
            critic, p, real, fake, loss=loss, extra=extra, kind="r1", score=logit, **options
        )
        return total, stats.aux

    p, real, fake = given = parameters(), draw(6, 3), draw(6, 3)
    real, fake = (logit(critic(p, x)) for x in (real, fake))
    aux = {"gap": (real - fake).max()}
    assert_same(route(step, *given)[2], (aux, fake) if with_extra else aux)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 4}, {"backend": "torch"}, {"compile": True}], ids=str)
def test_in_jax_the_other_results_are_differentiable(options, x64):
    w, x = jnp.array([0.3, -0.2]), jnp.arange(12.0).reshape(6, 2) / 6

    def score(w, x):
        return jnp.tanh(x @ w)

    def ours(w):
        stats = purepen.critic_loss(score, w, x, -x, kind="r1", **options)[1]
        gradients = purepen.input_gradients(score, w, x, **options)
        return stats.real_scores.sum() + stats.gradient_norms.sum() + stats.penalty + (gradients**3).sum()

    def plain(w):
        gradients = jax.grad(lambda x: score(w, x).sum())(x)
        norms = jnp.linalg.norm(gradients, axis=1)
        return score(w, x).sum() + norms.sum() + (norms**2).mean() + (gradients**3).sum()

    assert jnp.allclose(jax.grad(ours)(w), jax.grad(plain)(w), rtol=1e-10)
    assert jnp.isfinite(jax.grad(ours)(0 * w)).all()


@pytest.mark.parametrize("options", [{}, {"method": "vmap"}, {"chunk_size": 4}, {"backend": "jax"}], ids=str)
def test_what_a_loss_writes_to_the_critics_modules_is_state(options):
    model, (real, fake) = nn.Linear(3, 1).double(), draw(2, 6, 3)
    model.register_buffer("anchor", draw(()) * 0)

    def loss(real, fake):
        return (fake - model.anchor.lerp_(real.mean().detach(), 0.5)).square().mean()

    for _ in range(2):
        total, _ = purepen.critic_loss(model, None, real, fake, loss=loss, kind="r1", **options)
        total.backward()
    assert_same(model.anchor, 0.75 * model(real).mean().detach())


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("size", [0, arrays.SMALL], ids=["merged", "small"])
@pytest.mark.parametrize("options", [{}, {"method": "vmap"}, {"chunk_size": 4}, {"backend": "jax"}], ids=str)
def test_a_stash_is_used_by_returning_it(options, size, checkpointed, monkeypatch):
    monkeypatch.setattr(arrays, "SMALL", size)
    model, real, fake = Stashing(checkpointed=checkpointed), draw(6, 3), draw(6, 3)
    twin = copy.deepcopy(model)
    scores, gradient = routes.input_gradient(twin, real)
    expected = twin.balance_loss + gradient.square().sum(1).mean() - scores.mean() + twin(fake).mean()
    options = options | {"kind": "r1", "score": lambda out: out[0], "extra": lambda real, fake: real[1]}
    value, _ = purepen.critic_loss(lambda D, x: (D(x), D.balance_loss), model, real, fake, **options)
    found, wanted = (
        torch.autograd.grad(v, list(m.parameters())) for v, m in ((value, model), (expected, twin))
    )
    assert_same((value, found), (expected, wanted))


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_small_extra_survives_float16(framework):
    def step(p, x, dtype):
        def narrow(p, x):
            return critic(
                *jax.tree.map(lambda a: a.to(dtype) if framework == "torch" else a.astype(dtype), (p, x))
            )

        def extra(real, fake):
            return 1e-9 * (real["classes"] ** 2).mean()

        return purepen.critic_loss(narrow, p, x, loss=None, kind="r1", weight=0.0, score=logit, extra=extra)[
            0
        ], ()

    route, space = (routes.ALL["default"], torch) if framework == "torch" else (routes.ALL["JAX"], jnp)
    problem = jax.tree.map(torch.Tensor.float, (parameters(), draw(6, 3)))
    half, full = (
        route(lambda *args, d=d: step(*args, d), *problem)[1] for d in (space.float16, space.float32)
    )
    assert (half["body"] - full["body"]).norm() < 1e-2 * full["body"].norm()
