"""Data that is more than one array of one size, and numbers at the ends of their range."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import purepen
from tests.torch.critics import control, kernels
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import Case, Net, around, mix, result, textbook
from tests.torch.critics.state import IMAGES, convolutional

ROUTES = pytest.mark.parametrize("route", [{}, {"method": "vmap"}, {"backend": "jax"}], ids=str)


@ROUTES
def test_multi_scale_inputs_share_one_alpha_and_one_norm(route):
    def run(net, x):
        return net.fine(x["fine"]) * net.coarse(x["coarse"][0].flatten(1)).tanh()

    case = Case("scales", lambda: Net(run, fine=convolutional(), coarse=nn.Linear(8, 1)), shape=IMAGES)
    real, fake = ({"fine": x, "coarse": [F.avg_pool2d(x, 2)]} for x in case.data()[:2])
    critic, plain = case.critic(), case.critic()

    zero, one = torch.zeros(3, 1, dtype=torch.float64), torch.ones(3, 1, dtype=torch.float64)
    _, stats = purepen.critic_loss(lambda _, x: x**2 / 2, None, one, zero, loss=None, key=5)
    alpha = stats.gradient_norms
    fine = mix(real["fine"], fake["fine"], alpha).requires_grad_()
    coarse = mix(real["coarse"][0], fake["coarse"][0], alpha).requires_grad_()
    parts = torch.autograd.grad(
        plain({"fine": fine, "coarse": [coarse]}).sum(), (fine, coarse), create_graph=True
    )
    norms = torch.cat([part.flatten(1) for part in parts], 1).norm(dim=1)

    value = purepen.penalty(critic, None, real, fake, key=5, **route)
    assert_same(result(value, critic.parameters()), result(((norms - 1) ** 2).mean(), plain.parameters()))


@ROUTES
def test_packs_are_the_plain_penalty_of_joined_rows(route):
    case = Case("packs", lambda: around(torch.sin), shape=(6, 2))
    critic, plain, (real, fake, alpha) = case.critic(), case.critic(), case.data()
    value = purepen.penalty(
        lambda net, x: net(x.view(-1, 4)),
        critic,
        real,
        fake,
        kind=purepen.Kind(pack=2),
        alpha=alpha[:3],
        **route,
    )
    expected = textbook(plain, real.view(3, 4), fake.view(3, 4), alpha[:3])
    assert_same(result(value, critic.parameters()), result(expected, plain.parameters()))


@ROUTES
def test_a_short_last_batch_follows_a_full_one(route):
    case = Case("short", lambda: around(torch.sin))
    critic = case.critic()
    for rows in (3, 2):
        real, fake, alpha = (array[:rows] for array in case.data())
        value, grads = purepen.value_and_grad(critic, None, real, fake, alpha=alpha, **route)
        plain = case.critic()
        assert_same([value, *grads.values()], result(textbook(plain, real, fake, alpha), plain.parameters()))


@pytest.mark.parametrize("method", ["batch", "vmap"])
@pytest.mark.parametrize(
    "case",
    [control.recurrent(nn.LSTM), kernels.attention("causal", is_causal=True)],
    ids=["LSTM", "attention"],
)
def test_float32_takes_other_kernels_to_the_same_result(case, method):
    plain, critic, data = case.critic(plain=True), case.critic().float(), case.data()
    real, fake, alpha = (array.float() for array in data)
    value = purepen.penalty(critic, None, real, fake, alpha=alpha, method=method)
    expected = [array.float() for array in result(textbook(plain, *data), plain.parameters())]
    torch.testing.assert_close(result(value, critic.parameters()), expected)


@ROUTES
def test_a_zero_gradient_gives_finite_results(route):
    critic, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1)), torch.randn(3, 4)
    nn.init.constant_(critic[0].bias, -100)
    value, grads = purepen.value_and_grad(critic, None, x, -x, **route)
    assert value == 1
    assert all(torch.equal(grad, torch.zeros_like(grad)) for grad in grads.values())


@ROUTES
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_half_precision_norm_beyond_float16_s_range(dtype, route):
    critic = nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 1)).to(dtype)
    nn.init.constant_(critic[1].weight, 4)
    value, grads = purepen.value_and_grad(
        critic, None, torch.randn(2, 3, 64, 64).to(dtype), kind="r1", **route
    )
    assert (value.dtype, value.item()) == (torch.float32, 196_608)
    assert torch.equal(grads["1.weight"], torch.full_like(critic[1].weight, 8))


@ROUTES
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_stays_within_the_format_s_precision(dtype, route, device):
    plain, x = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(8, 4)
    critic = copy.deepcopy(plain)
    with torch.autocast(device.type, dtype):
        value = purepen.penalty(critic, None, x, x, **route)
    expected = result(textbook(plain, x, x, torch.ones(8)), plain.parameters())
    for ours, theirs in zip(result(value, critic.parameters()), expected, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() <= 4 * torch.finfo(dtype).eps * theirs.norm()
