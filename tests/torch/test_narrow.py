"""A strided first convolution of few channels, whose input gradient is ours on a CPU."""

from unittest import mock

import pytest
import torch
from torch import nn

import purepen
from purepen._torch import arrays
from purepen._torch.backward import narrow
from purepen._torch.forward import convolution
from tests.torch.by_hand import data, slope
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import Net, result

LAYERS = {
    "1d": (lambda: nn.Conv1d(2, 4, 5, 3, 1), (17,)),
    "2d": (lambda: nn.Conv2d(2, 4, 4, 2, 1), (8, 9)),
    "3d": (lambda: nn.Conv3d(2, 4, (3, 2, 1), (2, 1, 3), (0, 1, 0)), (6, 4, 8)),
    "a stride beyond the kernel": (lambda: nn.Conv2d(2, 4, 2, 4), (11, 9)),
    "padding beyond the kernel": (lambda: nn.Conv2d(2, 4, 2, 2, 3), (5, 6)),
    "frozen": (lambda: nn.Conv2d(2, 4, 3, 2).requires_grad_(False), (7, 7)),
    "channels last": (lambda: nn.Conv2d(2, 4, 3, 2).to(memory_format=torch.channels_last), (7, 8)),
}


def compare(critic, shape, **options):
    """Returns how many input gradients were ours."""
    real, fake = data(2, 3, 2, *shape)
    trainable = [p for p in critic.double().parameters() if p.requires_grad]
    scores = critic(x := real.clone().requires_grad_())
    by_hand = critic(fake).mean() - scores.mean() + slope(scores, x).square().flatten(1).sum(1).mean()
    with (
        mock.patch.object(arrays, "SMALL", 0),
        mock.patch.object(narrow, "input_gradient", side_effect=narrow.input_gradient) as ours,
    ):
        total, _ = purepen.critic_loss(critic, None, real, fake, kind="r1", **options)
    assert_same(result(total, trainable), result(by_hand, trainable))
    return ours.call_count


@pytest.mark.parametrize("method", ["batch", "vmap"])
@pytest.mark.parametrize("activation", [torch.relu, torch.tanh], ids=["merged", "plain"])
@pytest.mark.parametrize("name", LAYERS)
def test_it_is_the_hand_written_step(name, activation, method):
    make, shape = LAYERS[name]
    with torch.device("cpu"):
        critic = Net(
            lambda net, x: net.last(activation(net.first(x)).flatten(2).mean(2)),
            first=make(),
            last=nn.Linear(4, 1),
        )
        with mock.patch.object(
            convolution, "phases_as_channels", side_effect=narrow.phases_as_channels
        ) as unstrided:
            assert compare(critic, shape, method=method) == (method == "batch")
        assert unstrided.called == (method == "vmap")


def test_an_input_that_is_used_twice_is_left_to_torch():
    with torch.device("cpu"):
        critic = Net(
            lambda net, x: net.first(x).tanh().sum((1, 2)) * x.sum((1, 2)), first=nn.Conv1d(2, 4, 3, 2)
        )
        assert compare(critic, (9,)) == 0
