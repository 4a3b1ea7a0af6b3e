import copy

import jax.numpy as jnp
import pytest
import torch
from torch import nn

import purepen


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, g):
        return g * (1 - ctx.saved_tensors[0].tanh() ** 2)


class SlightlyOff(Tanh):
    @staticmethod
    def backward(ctx, g):
        return 1.001 * Tanh.backward(ctx, g)


class Forgetful(Tanh):
    @staticmethod
    def backward(ctx, g):
        return g * (1 - ctx.saved_tensors[0].detach().tanh() ** 2)


class OnlyOnce(Tanh):
    backward = staticmethod(torch.autograd.function.once_differentiable(Tanh.backward))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g


class Critic(nn.Module):
    def __init__(self, function=Tanh):
        super().__init__()
        self.first, self.last = nn.utils.spectral_norm(nn.Linear(3, 8)), nn.Linear(8, 1)
        self.drop, self.function = nn.Dropout(0.3), function

    def forward(self, x):
        hidden = Tanh.apply(self.first(x.float()))
        return self.last(self.drop(hidden + self.function.apply(2 * hidden)))


@pytest.fixture
def data():
    return torch.randn(2, 6, 3)


@pytest.mark.parametrize(
    "options", [{}, {"kind": "r1+r2", "reduction": "none"}, {"kind": "approx-r1"}], ids=str
)
def test_a_correct_critic_passes_and_is_left_as_it_was(data, options):
    critic = Critic()
    state, draws = copy.deepcopy(critic.state_dict()), torch.get_rng_state()
    report = purepen.crosscheck(critic, None, *data, **options)
    assert report.ok
    assert report.worst.error < 1e-10
    assert [row.name for row in report.rows] == ["value", "input gradients", *dict(critic.named_parameters())]
    assert all(row.name in str(report) for row in report.rows)
    torch.testing.assert_close(critic.state_dict(), state, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in critic.parameters())
    assert torch.equal(torch.get_rng_state(), draws)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("function", [SlightlyOff, Forgetful, OnlyOnce, StraightThrough])
def test_a_wrong_backward_fails_and_only_it_is_named(data, function):
    report = purepen.crosscheck(Critic(function), None, *data)
    assert not report.ok
    assert not report
    assert function.__name__ in str(report)
    assert "Tanh" not in str(report)


def test_a_lost_second_derivative_shows_in_the_parameters_alone(data):
    report = purepen.crosscheck(Critic(Forgetful), None, *data)
    assert [row.ok for row in report.rows[:2]] == [True, True]
    assert report.worst.name.startswith("first.")
    assert f"{report.worst.name}{list(report.worst.position)}" in str(report)


def test_a_closed_over_tensor_is_compared_too(data):
    scale = torch.randn(3, requires_grad=True)
    for function, ok in ((Tanh, True), (Forgetful, False)):
        report = purepen.crosscheck(lambda _, x, f=function: f.apply(x * scale).sum(1), None, *data)
        assert (report.rows[-1].name, report.ok) == ("other tensor 0", ok)


def test_nan_is_no_agreement(data):
    data[0, 0, 0] = torch.nan
    report = purepen.crosscheck(Critic(), None, *data)
    assert not report.ok
    assert "NaN" in str(report)


def test_a_jax_critic_is_refused():
    with pytest.raises(ValueError, match="torch critic"):
        purepen.crosscheck(lambda w, x: x @ w, jnp.ones(2), jnp.ones((3, 2)), kind="r1")
