"""Layouts of an image for which torch's own gradient of a batch or instance norm is wrong on a CPU."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import purepen
from purepen._torch import arrays
from tests.properties.textbook import right_norms
from tests.torch.critics.harness import Net
from tests.torch.rules.compare import randn

pytestmark = pytest.mark.filterwarnings("ignore:.*[Bb]atch norm")

NORMS = {
    "batch": lambda x, gain: F.batch_norm(x, None, None, gain, training=True),
    "frozen": lambda x, gain: F.batch_norm(x, x.new_zeros(3), x.new_ones(3), gain),
    "instance": lambda x, gain: F.instance_norm(x, weight=gain),
}
LAYOUTS = {
    "one image": ((1, 3, 2, 4), (2, 3, 0, 1)),
    "one row": ((2, 3, 1, 4), (0, 3, 1, 2)),
    "one column": ((2, 3, 4, 1), (0, 2, 1, 3)),
    "one frame": ((2, 3, 1, 2, 4), (0, 3, 4, 1, 2)),
    "positions first": ((2, 3, 2, 4), (2, 3, 0, 1)),
}
"""Each is a shape, and the order of its axes in memory."""


def by_hand(grad, net, x):
    x = x.clone().requires_grad_()
    scores = net(x)
    return grad(scores.sum(), x, create_graph=True)[0].square().sum() / len(x), scores


def inner_gradient(net, x):
    return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0].square().flatten(1).sum(1)


PENALTIES = [
    lambda net, x: purepen.penalty(net, None, x, kind="r1"),
    lambda net, x: by_hand(purepen.autograd.grad, net, x)[0],
    lambda net, x: purepen.gradient_loss(inner_gradient, net, x, loss=lambda scores, _: scores.mean())[0],
]


@pytest.mark.parametrize("small", [arrays.SMALL, 0], ids=["small", "large"])
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("of", ["input", "cotangent"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("norm", NORMS)
def test_the_gradient_does_not_depend_on_the_layout(norm, layout, of, checkpointed, small, monkeypatch):
    monkeypatch.setattr(arrays, "SMALL", small)
    shape, order = LAYOUTS[layout]
    back = [order.index(axis) for axis in range(len(shape))]

    def sine(x, is_permuted):
        """Both its result and the gradient of `x` have the layout."""
        x = x.permute(order) if is_permuted else x
        y = x.flatten().sin().view(x.shape)
        return y.permute(back) if is_permuted else y

    def block(net, x):
        return sine(NORMS[norm](sine(x * net.before, of == "input"), net.gain), of == "cotangent") * net.after

    def critic(net, x):
        y = checkpoint(block, net, x, use_reentrant=False) if checkpointed else block(net, x)
        return y.cos().flatten(1).sum(1)

    sizes = {"before": shape[1:], "gain": [3], "after": shape[1:]}
    net = Net(critic, **{name: nn.Parameter(randn(*size)) for name, size in sizes.items()})
    real, fake = randn(2, *shape)

    def with_gradients(value):
        return value, torch.autograd.grad(value, list(net.parameters()))

    with right_norms():
        expected = with_gradients(by_hand(torch.autograd.grad, net, real)[0])
        penalty, scores = by_hand(torch.autograd.grad, net, real)
        step = with_gradients(net(fake).mean() - scores.mean() + penalty)
    for ours in PENALTIES:
        torch.testing.assert_close(with_gradients(ours(net, real)), expected)
    total, _ = purepen.critic_loss(net, None, real, fake, loss="wasserstein", kind="r1", weight=1.0)
    torch.testing.assert_close(with_gradients(total), step)


@pytest.mark.parametrize("shape", [(1, 3, 2, 4), (2, 3, 1, 4)])
def test_a_channels_last_norm_in_a_checkpoint_keeps_its_layout(shape):
    def block(net, x):
        return net.norm(x).permute(0, 2, 3, 1).view(-1).sin().view(len(x), -1)

    net = Net(lambda net, x: checkpoint(block, net, x, use_reentrant=False), norm=nn.BatchNorm2d(3)).double()
    x = randn(*shape).contiguous(memory_format=torch.channels_last)
    expected = by_hand(torch.autograd.grad, net, x)[0]
    torch.testing.assert_close(purepen.penalty(net, None, x, kind="r1"), expected)
