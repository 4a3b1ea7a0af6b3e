"""Derivatives by `torch.func`, or in batches, that the critic or the user's loss takes itself."""

import pytest
import torch
from torch import func, nn
from torch.autograd import grad

import purepen
from purepen._torch import arrays
from tests.torch.by_hand import assert_r1_is_right, data, slope
from tests.torch.critics.checks import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # by torch's forward mode


@pytest.fixture(autouse=True)
def with_every_rule(monkeypatch):
    monkeypatch.setattr(arrays, "SMALL", 0)


class SpelledOutNorm(nn.Module):
    """torch's own third derivative of a layer norm is wrong."""

    def forward(self, x):
        return (x - x.mean(-1, keepdim=True)) * (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()


def network(layer):
    torch.manual_seed(0)
    first = nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 3, 2), nn.Flatten()
    return nn.Sequential(*first, layer, nn.Linear(6, 4), nn.LeakyReLU(), nn.Linear(4, 1)).double()


def by_vjp(net, x):
    scores, pullback = func.vjp(net, x)
    return pullback(torch.ones_like(scores))[0]


def by_grad(net, x):
    return func.grad(lambda x: net(x).sum())(x)


def of_each(transform):
    return lambda net, x: torch.vmap(transform(lambda one: net(one[None]).sum()))(x)


WAYS = pytest.mark.parametrize(
    "way",
    [by_vjp, by_grad, of_each(func.grad), of_each(func.jacrev), of_each(func.jacfwd)],
    ids=["vjp", "grad", "vmap of grad", "jacrev", "jacfwd"],
)


@WAYS
@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"method": "vmap"}], ids=str)
@pytest.mark.parametrize(
    "layer", [nn.SiLU(), nn.Softplus(), nn.LayerNorm(6, elementwise_affine=False)], ids=str
)
def test_in_a_critic(layer, options, way):
    net = network(layer)
    twin = nn.Sequential(*net[:3], SpelledOutNorm() if isinstance(layer, nn.LayerNorm) else layer, *net[4:])
    assert_r1_is_right(
        lambda net, x: (way(net, x) * x).tanh().sum(1),
        lambda _, x: (slope(twin(x), x) * x).tanh().sum(1),
        net,
        data(4, 3),
        **options,
    )


def trained(value, net, x):
    return value, grad(value, [x, *net.parameters()], allow_unused=True)


@WAYS
@pytest.mark.parametrize("options", [{}, {"chunk_size": 2}, {"method": "vmap"}], ids=str)
def test_in_a_loss(options, way):
    net, x = network(nn.SiLU()), data(4, 3).requires_grad_()

    def loss(scores, gradient):
        return (way(net, x.sin()) * gradient + scores).square().mean()

    ours, _ = purepen.gradient_loss(net, None, x, loss=loss, **options)
    assert_same(trained(ours, net, x), trained(loss(net(x), slope(net(x), x)), net, x))


def by_flag(outputs, inputs, rows):
    return grad(outputs, inputs, rows, create_graph=True, is_grads_batched=True)


def by_vmap(outputs, inputs, rows):
    return torch.vmap(lambda row: grad(outputs, inputs, row, create_graph=True))(rows)


@pytest.mark.parametrize("way", [by_flag, by_vmap])
@pytest.mark.parametrize("function", ["gradient_loss", "autograd.grad"])
def test_batched_derivatives_of_a_rectified_networks_gradient_can_be_trained_on(function, way):
    net, x, rows = network(nn.ReLU()), data(4, 3).requires_grad_(), data(2, 4, 3)

    def loss(_, gradient):
        return way(gradient, [net[1].weight], rows)[0].square().mean()

    if function == "gradient_loss":
        ours, _ = purepen.gradient_loss(net, None, x, loss=loss)
    else:
        ours = loss(None, purepen.autograd.grad(net(x).sum(), x, create_graph=True)[0])
    assert_same(trained(ours, net, x), trained(loss(None, slope(net(x), x)), net, x))
