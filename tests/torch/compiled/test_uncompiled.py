"""What cannot be captured or compiled runs uncompiled, with one warning that has the line and the cause."""

import copy
import random
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import purepen
from purepen._torch.compat import dynamo
from tests.torch.compiled.compare import Critic, assert_as_eager, training_run
from tests.torch.critics.harness import Net

pytestmark = pytest.mark.usefixtures("graphs")


class Unfollowed(torch.autograd.Function):
    """What its backward reads could not be guarded."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * (time.time() > 0)


def reassigned(net, x):
    net.mean.data = 0.9 * net.mean.data + 0.1 * x.detach().mean(0)
    return x - net.mean


def around(op):
    net = Net(lambda net, x: op(net, net.first(x)).sin().sum(1), first=nn.Linear(3, 3))
    net.register_buffer("mean", torch.zeros(3))
    return net


CAUSES = {
    "NumPy's draw": (lambda net, x: x * np.random.rand(), "rand", "np.random.rand"),
    "Python's draw": (lambda net, x: x * random.gauss(), "gauss", "random.gauss"),
    "a branch": (lambda net, x: x if x.sum() > 0 else -x, "branches on a tensor's value", "x.sum"),
    "a list": (lambda net, x: x * x.tolist()[0][0], "tolist", "x.tolist"),
    "a write to a weight": (lambda net, x: x + net.first.bias.data.mul_(0.9), "overwrites its param", "mul_"),
    "new memory": (reassigned, "other memory", "net.mean.data ="),
    "a backward": (lambda net, x: Unfollowed.apply(x), "time", "time.time"),
}


@pytest.mark.parametrize(("op", "cause", "line"), CAUSES.values(), ids=CAUSES)
def test_the_run_is_the_eager_one_and_one_warning_says_why(op, cause, line, graphs):
    with pytest.warns(UserWarning, match=f"runs uncompiled, because.*{cause}") as said:
        found = training_run(around(op), compile=True)
    (message,) = (str(warning.message) for warning in said)
    assert line in message.partition(f"{__file__}:")[2]
    assert_close(found, training_run(around(op), compile=False))
    assert not graphs


def test_another_critic_of_the_same_class_is_still_compiled(graphs):
    with pytest.warns(UserWarning, match="runs uncompiled"):
        training_run(around(reassigned), compile=True)
    training_run(around(lambda net, x: x), compile=True)
    assert len(graphs) == 1


@pytest.mark.parametrize("fails_at", [0, 3], ids=["while it compiles", "in a later call"])
def test_a_failure_of_inductor(fails_at, monkeypatch):
    def inductor(graph, *_):
        def code(*inputs):
            if len(calls) == fails_at:
                raise AssertionError("No working C++ compiler")
            calls.append(None)
            return torch.no_grad()(graph)(*inputs)

        return code if fails_at else code()

    calls, critic = [], Critic()
    monkeypatch.setattr(dynamo, "inductor", inductor)
    with pytest.warns(UserWarning, match=r"runs uncompiled.*No working C\+\+ compiler") as said:
        found = training_run(copy.deepcopy(critic), compile=True)
    assert_close(found, training_run(critic, compile=False))
    assert len(said) == 1


def test_the_critics_own_error_is_raised_as_it_is_and_not_held_against_it(graphs):
    critic = nn.Linear(2, 1)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        purepen.penalty(critic, None, torch.randn(4, 3), kind="r1", compile=True)
    purepen.penalty(critic, None, torch.randn(4, 2), kind="r1", compile=True)
    assert len(graphs) == 1


def test_pythons_draws_are_made_anew_at_each_call():
    runs = [training_run(around(lambda net, x: x * random.uniform(1, 2)), compile=on) for on in (True, False)]
    assert_close(*runs)


def test_approx_r1_is_compiled_only_if_both_points_get_the_same_critic(graphs):
    critic = Critic()
    assert_as_eager(critic.eval(), None, critic.parameters(), kind="approx-r1")
    with pytest.warns(UserWarning, match="runs uncompiled.*same draws"):
        assert_as_eager(critic.train(), None, critic.parameters(), kind="approx-r1")
    assert len(graphs) == 1


def test_a_backward_hook(graphs):
    critic = Critic()
    critic.first.register_full_backward_hook(lambda module, inputs, outputs: (2 * inputs[0],))
    with pytest.warns(UserWarning, match="runs uncompiled.*backward"):
        assert_as_eager(critic, None, critic.parameters())
    assert not graphs


def test_dynamo_may_be_disabled(graphs, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    critic = Critic()
    with warnings.catch_warnings(action="error"):
        assert_as_eager(critic, None, critic.parameters())
    assert not graphs
