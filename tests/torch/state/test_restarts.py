"""Only a critic's first call may start again, and that advances nothing twice."""

import contextlib
import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import purepen
from tests.core.routes import draw, input_gradient
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import Net


class Replay:
    draws = 0


class Differentiating(nn.Module):
    """It takes a gradient by its input, which is found out only after its state has moved."""

    def __init__(self):
        super().__init__()
        self.field, self.replay, self.calls = nn.Linear(3, 1).double(), Replay(), 0
        self.register_buffer("small", torch.zeros(()))
        self.register_buffer("large", torch.zeros(256, 256))

    def forward(self, x):
        self.replay.draws += 1
        self.calls += 1
        self.small += 1
        self.large += 1
        x = x + random.random() + torch.rand_like(x)
        return torch.autograd.grad(self.field(x).tanh().sum(), x, create_graph=True)[0].square().sum(1)


@pytest.mark.parametrize(
    "passing",
    [lambda D: (D, None), lambda D: (lambda D, x: D(x), D), lambda D: (lambda x: D(x), None)],
    ids=["as critic_fn", "as params", "closed over"],
)
def test_a_gradient_in_forward_costs_one_pass_in_all(passing):
    model, batches = Differentiating(), draw(6, 4, 3)
    twin = copy.deepcopy(model)

    def train(module, total):
        torch.manual_seed(0), random.seed(0)
        for x in batches:
            total(x).backward()
        return module.calls, module.small, module.large, module.field.weight.grad

    options = {"kind": None, "loss": None, "extra": lambda real, _: real.mean()}
    found = train(model, lambda x: purepen.critic_loss(*passing(model), x, **options)[0])
    assert_same(found, train(twin, lambda x: twin(x.clone().requires_grad_()).mean()))
    assert model.replay.draws <= twin.replay.draws + 1


@pytest.mark.parametrize("size", [2, 256], ids=["small", "large"])
def test_a_later_call_that_starts_again_advances_once_or_raises(size):
    def run(net, x):
        net.steps += 1
        scores = x.sin().sum(1)
        return torch.autograd.grad(scores.sum(), x, create_graph=True)[0].sum(1) if net.is_late else scores

    def step():
        purepen.critic_loss(critic, None, draw(4, 3), kind=None, loss=None, extra=lambda r, _: r.mean())

    critic = Net(run, steps=nn.Buffer(torch.zeros(size, size)), is_late=False)
    step()
    critic.is_late = True
    with pytest.raises(ValueError, match="large buffer") if size > 2 else contextlib.nullcontext():
        step()
    assert critic.steps.mean() == 2


@pytest.mark.parametrize(
    "generator",
    [random.random, np.random.rand, lambda: torch.rand(()).item()],
    ids=["Python", "NumPy", "torch"],
)
def test_a_later_call_that_starts_again_draws_as_by_hand(generator):
    def run(net, x):
        scores = (x + generator()).sin().sum(1)
        return torch.autograd.grad(scores.sum(), x, create_graph=True)[0].sum(1) if net.is_late else scores

    def train(total):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return [total().detach() for critic.is_late in (False, True, True)]

    critic, x = Net(run), draw(4, 3)
    options = {"kind": None, "loss": None, "extra": lambda real, _: real.mean()}
    found = train(lambda: purepen.critic_loss(critic, None, x, **options)[0])
    assert_same(found, train(lambda: critic(x.clone().requires_grad_()).mean()))


def test_an_advancing_call_runs_a_lazy_module_once_for_each_batch():
    critic, passes = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(1)), []
    critic.register_forward_hook(lambda *_: passes.append(1))
    with pytest.warns(UserWarning, match="batch norm"):
        purepen.critic_loss(critic, None, *torch.randn(2, 4, 3), kind="r1")[0].backward()
    assert len(passes) == critic[1].num_batches_tracked == 2
    assert critic[0].weight.grad.any()


def growing(*layers):
    """Its last child is for a later stage, and stays lazy."""
    body = nn.Sequential(*layers, nn.Tanh(), nn.Linear(4, 1)).double()
    return Net(lambda net, x: net.body(x), body=body, later=nn.LazyLinear(4))


def three_steps(build, step):
    torch.manual_seed(0)
    critic, passes = build(), []
    critic.register_forward_hook(lambda *_: passes.append(1))
    return [step(critic).detach() for _ in range(3)], torch.rand(3), len(passes)


def r1_by_hand(critic, x):
    return input_gradient(critic, x)[1].square().sum(1).mean()


@pytest.mark.parametrize("passing", [lambda D: D, lambda D: lambda x: D(x)], ids=["a module", "closed over"])
def test_a_penalty_runs_lazy_modules_once_and_draws_as_by_hand(passing):
    def build():
        return growing(nn.Dropout(), nn.LazyLinear(4), nn.Dropout())

    x = draw(4, 3)
    found = three_steps(build, lambda critic: purepen.penalty(passing(critic), None, x, kind="r1"))
    assert_same(found, three_steps(build, lambda critic: r1_by_hand(critic, x)))


def test_a_pass_that_initialises_nothing_spends_no_draws():
    def build():
        return growing(nn.Linear(3, 4), nn.Dropout())

    x = draw(4, 3)
    found = three_steps(build, lambda critic: purepen.value_and_grad(critic, None, x, kind="r1")[0])
    assert_same(found[:2], three_steps(build, lambda critic: r1_by_hand(critic, x))[:2])


def test_a_call_that_starts_again_does_not_reuse_the_draws_of_a_lazy_module():
    def run(net, x):
        return torch.autograd.grad(net.field(x).tanh().sum(), x, create_graph=True)[0].sum(1)

    def build():
        return Net(run, field=nn.LazyLinear(4, dtype=torch.float64))

    x, options = draw(4, 3), {"kind": None, "loss": None, "extra": lambda real, _: real.mean()}
    found = three_steps(build, lambda critic: purepen.critic_loss(critic, None, x, **options)[0])
    assert_same(found, three_steps(build, lambda critic: critic(x.clone().requires_grad_()).mean()))


def test_what_is_remembered_does_not_keep_the_critic_alive():
    critic = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 1))
    purepen.penalty(critic, None, torch.randn(4, 3), kind="r1")
    reference = weakref.ref(critic)
    del critic
    gc.collect()
    assert reference() is None
