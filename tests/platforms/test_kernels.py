"""Fused kernels where one derivative is enough, and launches that fit a GPU's limits."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import purepen
from tests.platforms.spy import Spy
from tests.torch.critics.harness import Net, result


def attending(net, x):
    return F.scaled_dot_product_attention(*net.layer(x)[:, None].chunk(3, -1)).mean((1, 2, 3))


def recurrent(net, x):
    net.layer.flatten_parameters()
    return net.layer(x)[0].mean((1, 2))


FUSED = {
    "attention": lambda: Net(attending, layer=nn.Linear(16, 48)),
    "transformer": lambda: Net(
        lambda net, x: net.layer(x).square().mean((1, 2)),
        layer=nn.TransformerEncoderLayer(16, 2, 8, 0.0, batch_first=True),
    ),
    "lstm": lambda: Net(recurrent, layer=nn.LSTM(16, 8, 2, batch_first=True)),
}
FUSED_NAMES = ("_attention", "mkldnn_rnn", "cudnn_rnn")
ONCE = {
    "approx-r1": lambda critic, x: purepen.penalty(critic, None, x, kind="approx-r1"),
    "no penalty": lambda critic, x: purepen.critic_loss(critic, None, x, x, kind=None)[0],
    "beside a penalty": lambda critic, x: purepen.critic_loss(critic, None, x, x)[0],
    "each sample": lambda critic, x: purepen.critic_loss(critic, None, x, x, kind=None, reduction="none")[0],
}


@pytest.mark.parametrize("call", ONCE)
@pytest.mark.parametrize("name", FUSED)
def test_a_pass_with_one_derivative_runs_the_users_kernels(name, call, device):
    dtype = torch.float32 if name == "lstm" else torch.bfloat16
    critic, x = FUSED[name]().to(device, dtype), torch.randn(2, 32, 16, device=device, dtype=dtype)
    with Spy() as theirs:
        critic(x).sum().backward()
    with Spy() as ours:
        ONCE[call](critic, x).sum().backward()
    assert len(theirs.names(*FUSED_NAMES)) >= 2
    assert ours.names(*FUSED_NAMES) == theirs.names(*FUSED_NAMES)


@pytest.mark.parametrize("compile", [False, True])
def test_the_loss_through_fused_kernels_is_the_hand_written_one(compile, device):
    lstm = nn.LSTM(16, 16, batch_first=True)
    critic = Net(lambda net, x: attending(net, net.lstm(x)[0]), lstm=lstm, layer=nn.Linear(16, 48)).to(device)
    real, fake = torch.randn(2, 2, 2, 16, device=device)
    twin = copy.deepcopy(critic).to(device)  # which packs its weights for cuDNN again
    total, _ = purepen.critic_loss(critic.eval(), None, real, fake, kind=None, compile=compile)
    expected = result(twin(fake).mean() - twin(real).mean(), twin.parameters())
    assert_close(result(total, critic.parameters()), expected)


@pytest.mark.parametrize("kind", [None, "approx-r1"])
def test_a_critic_that_differentiates_its_attention_gets_a_second_derivative(kind, device):
    def normalised(net, x):
        scores = attending(net, F.dropout(x, 0.1))
        return scores / (1 + torch.autograd.grad(scores.sum(), x, create_graph=True)[0].norm(dim=(1, 2)))

    critic = Net(normalised, layer=nn.Linear(16, 48)).to(device, torch.float64)
    real, fake = torch.randn(2, 2, 3, 16, device=device, dtype=torch.float64)

    def total(bias):
        return purepen.critic_loss(critic, {"layer.bias": bias}, real, fake, kind=kind, key=0)[0]

    assert torch.autograd.gradcheck(total, critic.layer.bias.detach().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize("function", ["critic_loss", "per_sample_grads", "func.grad"])
def test_recurrent_weights_are_not_flattened_again(function, device, monkeypatch):
    critic, x = FUSED["lstm"]().to(device), torch.randn(4, 3, 16, device=device)
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda _: pytest.fail("flattened"))
    if function == "func.grad":
        value = functools.partial(purepen.penalty, critic, real=x, kind="r1")
        found = torch.func.grad(value)(dict(critic.named_parameters())).values()
    elif function == "per_sample_grads":
        found = [rows.mean(0) for rows in purepen.per_sample_grads(critic, None, x, kind="r1").values()]
    else:
        found = result(purepen.critic_loss(critic, None, x, x, kind="r1")[0], critic.parameters())[1:]
    assert_close(list(found), list(purepen.value_and_grad(critic, None, x, kind="r1")[1].values()))


def test_group_norm_keeps_within_the_launch_grid(device):
    layers = (
        nn.Conv1d(1, 512, 1),
        nn.Tanh(),
        nn.InstanceNorm1d(512, affine=True),
        nn.Tanh(),
        nn.Conv1d(512, 1, 3),
    )
    critic = nn.Sequential(*layers).to(device, torch.float64)
    x = torch.randn(130, 1, 3, device=device, dtype=torch.float64)
    with Spy() as spy:
        found = purepen.value_and_grad(critic, None, x, kind="r1")
    groups = [args[8] for name, args in spy.calls if name == "native_group_norm_backward"]
    assert 0 < max(groups) <= 65_535 < 130 * 512
    assert_close(found, purepen.value_and_grad(critic, None, x, kind="r1", method="vmap"))


@pytest.mark.parametrize("method", ["batch", "vmap"])
def test_a_batch_longer_than_the_launch_grid(method, device):
    """A layer of each family whose rule reshapes."""
    critic = nn.Sequential(
        *(nn.Conv1d(2, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.AvgPool1d(2, 1), nn.AdaptiveAvgPool1d(3)),
        *(nn.LayerNorm(3), nn.Softmax(1), nn.MaxPool1d(2), nn.Flatten(), nn.LeakyReLU(), nn.Linear(4, 1)),
    ).to(device, torch.float64)
    x = torch.randn(7, 2, 5, device=device, dtype=torch.float64)
    repeated = purepen.value_and_grad(critic, None, x.repeat(10_000, 1, 1), kind="r1", method=method)
    assert_close(repeated, purepen.value_and_grad(critic, None, x, kind="r1"))
