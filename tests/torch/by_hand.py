"""R1 by plain autograd, on a twin of the critic that does without what is being tested."""

import math

import torch
from torch import nn

import purepen
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import result, textbook_norms


def layers(*shapes):
    return nn.ModuleList(nn.Linear(*shape) for shape in shapes).double()


def data(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def attend(q, k, v, seen=1):
    weights = (q @ k.mT / math.sqrt(q.shape[-1])).exp() * seen
    return weights / weights.sum(-1, keepdim=True).clamp_min(1e-300) @ v


def assert_r1_is_right(critic, twin, net, x, **options):
    """Both take `(net, x)`."""
    expected = result(
        textbook_norms(lambda x: twin(net, x), x.as_subclass(torch.Tensor)).square().mean(), net.parameters()
    )
    net.zero_grad()
    value = purepen.penalty(critic, net, x, kind="r1", **options)
    assert all(parameter.grad is None for parameter in net.parameters())
    assert_same([part.as_subclass(torch.Tensor) for part in result(value, net.parameters())], expected)
