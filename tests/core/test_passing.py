"""Critics that take no `params`, and arrays in `args` that all samples share."""

import functools

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from torch import nn

import purepen
from tests.core import routes
from tests.core.routes import draw, namespace, over
from tests.torch.critics.checks import assert_same


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)).double()

    def judge(self, x, t=1.0):
        return (self.head(x) * t).tanh()

    def with_params(self, params, x):
        return self.judge(x, 2.0)


def _decorated(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


WAYS = {
    "a method": lambda m: (m.judge, {"args": (2.0,)}),
    "a method, by name": lambda m: (m.judge, {"kwargs": {"t": 2.0}}),
    "a method that needs params": lambda m: (m.with_params, {}),
    "a partial method": lambda m: (functools.partial(m.judge, t=2.0), {}),
    "a function": lambda m: (lambda x: m.judge(x, 2.0), {}),
    "a function with args": lambda m: (lambda x, t: m.judge(x, t), {"args": (2.0,)}),
    "a function with a default": lambda m: (lambda x, t=2.0: m.judge(x, t), {}),
    "a decorated function": lambda m: (_decorated(lambda x: m.judge(x, 2.0)), {}),
    "a function that takes params": lambda m: (lambda _, x: m.judge(x, 2.0), {}),
    "a function that takes anything": lambda m: (lambda *given: m.judge(given[1], 2.0), {}),
}


@pytest.mark.parametrize("options", [{}, {"chunk_size": 4}, {"backend": "jax"}, {"compile": True}], ids=str)
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_each_way_gives_the_step_by_hand(way, options, graphs):
    ours, theirs, (real, fake) = Model(), Model(), draw(2, 6, 3)
    theirs.load_state_dict(ours.state_dict())
    scores, gradient = routes.input_gradient(lambda x: theirs.judge(x, 2.0), real.clone())
    (theirs.judge(fake, 2.0).mean() - scores.mean() + gradient.square().sum(1).mean()).backward()
    critic, given = way(ours)
    purepen.critic_loss(critic, None, real, fake, kind="r1", **given, **options)[0].backward()
    assert_same(*([*(p.grad for p in m.parameters()), *m.buffers()] for m in (ours, theirs)))


def test_a_method_has_its_modules_gradients_and_takes_a_dict():
    model, x = Model().eval(), draw(6, 3)
    expected = purepen.value_and_grad(Model.judge, model, x, kind="r1")
    assert_same(purepen.value_and_grad(model.judge, None, x, kind="r1"), expected)
    assert_same(purepen.value_and_grad(model.judge, dict(model.named_parameters()), x, kind="r1"), expected)


def test_a_function_written_in_c():
    x = draw(6, 3)
    assert_same(purepen.input_gradients(torch.sin, None, x), x.cos())


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_in_jax(backend):
    class Judge(nnx.Module):
        def __init__(self):
            self.w, self.calls = nnx.Param(jnp.array([3.0, 4.0])), nnx.BatchStat(jnp.zeros(()))

        def judge(self, x):
            self.calls[...] += 1
            return x @ self.w[...]

    model, x, options = Judge(), jnp.ones((4, 2)), {"kind": "r1", "backend": backend}
    assert purepen.value_and_grad(model.judge, None, x, **options)[1]["w"][...].tolist() == [6, 8]
    purepen.critic_loss(model.judge, None, x, x, **options)
    assert model.calls[...] == 2
    gradient = jax.grad(lambda w: purepen.penalty(lambda x: x @ w, None, x, **options))(model.w[...])
    assert gradient.tolist() == [6, 8]


def test_non_saturating_is_logistic():
    model, (real, fake) = Model().eval(), draw(2, 6, 3)
    names = "logistic", "non-saturating"
    assert_same(*(purepen.critic_loss(model.judge, None, real, fake, loss=n, kind=None)[0] for n in names))


def conditioned(w, x, t, *, table):
    return namespace(x).tanh(x @ w * t[:, None] + table.sum(0))


@over(routes.ALL, but=["torch.func, oracle"])  # which refuses a trainable tensor that is closed over
def test_an_array_with_another_first_axis_is_shared(route):
    def ours(p, x, t, **options):
        given = {"args": (t,), "kwargs": {"table": p["table"] * 2}}
        return purepen.penalty(conditioned, p["w"], x, kind="r1", **given, **options), ()

    def by_hand(p, x, t):
        _, gradient = routes.input_gradient(lambda x: conditioned(p["w"], x, t, table=p["table"] * 2), x)
        return gradient.square().sum(1).mean(), ()

    given = {"w": draw(3, 5), "table": draw(4, 5)}, draw(6, 3), draw(6)  # as long as a chunk
    assert_same(route(ours, *given), routes.by_hand(by_hand, *given))


def test_per_sample_grads_and_crosscheck_share_it_too():
    w, x, t, table = torch.randn(3, 5), torch.randn(6, 3), torch.randn(6), torch.randn(4, 5)
    options = {"kind": "r1", "args": (t,), "kwargs": {"table": table}}
    each = purepen.per_sample_grads(conditioned, w, x, **options)
    torch.testing.assert_close(each.mean(0), purepen.value_and_grad(conditioned, w, x, **options)[1])
    assert purepen.crosscheck(conditioned, w, x, **options).ok


@pytest.mark.parametrize("of", ["kwargs", "fake_kwargs"])
@over(routes.SPLIT)
def test_one_that_happens_to_have_the_batchs_length_is_refused(route, of):
    def ours(w, x, t, table, **options):
        given = {"kwargs": {"table": table[:2]}} | {of: {"table": table}}
        return purepen.critic_loss(conditioned, w, x, x, kind="r1", args=(t,), **given, **options)[0], ()

    with pytest.raises(ValueError, match="only happens to have the batch's length"):
        route(ours, draw(3, 5), draw(6, 3), draw(6), draw(6, 5))


def test_arguments_that_are_converted_cost_no_more_passes_than_others():
    w, x, t, passes = draw(3, 5).requires_grad_(), draw(6, 3), draw(6), []

    def counted(w, x, t):
        passes[-1] += 1
        return conditioned(w, x, t, table=w)

    for options in ({"args": (t,)}, {"args": (t.numpy(force=True),)}, {"args": (t,), "detach_args": True}):
        passes.append(0)
        purepen.critic_loss(counted, w, x, x, chunk_size=3, **options)
    assert passes == [passes[0]] * 3
