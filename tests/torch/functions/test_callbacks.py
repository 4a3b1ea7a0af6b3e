"""Custom Functions that reach beyond their tensors: other libraries' checkpoints, above all."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import purepen
from tests.torch.by_hand import assert_r1_is_right, data, layers


class Accumulating(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, block):
        ctx.block, ctx.h = block, h.detach()
        return block(h).sin()

    @staticmethod
    def backward(ctx, g):
        h = ctx.h.clone().requires_grad_()
        with torch.enable_grad():
            ctx.block(h).sin().backward(g)
        return h.grad, None


@pytest.mark.parametrize("second_derivative", ["exact", "difference"])
def test_a_nested_backward_is_refused_before_it_writes_to_grad(second_derivative):
    def critic(n, x):
        return n[2](Accumulating.apply(n[0](x), n[1]))

    net = layers((3, 4), (4, 4), (4, 1))
    with pytest.raises(purepen.UnsupportedCritic, match="Accumulating"):
        purepen.penalty(critic, net, data(4, 3), kind="r1", second_derivative=second_derivative)
    assert all(parameter.grad is None for parameter in net.parameters())


class GivenWeights(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, h, *weights):
        ctx.block, ctx.h, ctx.weights = block, h, weights
        return block(h)

    @staticmethod
    def backward(ctx, g):
        h = ctx.h.detach().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.block(h), [h, *ctx.weights], g)


@pytest.mark.parametrize("second_derivative", ["exact", "difference"])
def test_a_checkpoint_that_detaches_its_input_is_refused(second_derivative):
    def critic(n, x):
        return n[2](GivenWeights.apply(n[1], n[0](x), *n[1].parameters()).tanh())

    net = layers((3, 4), (4, 4), (4, 1))
    with pytest.raises(purepen.UnsupportedCritic, match="GivenWeights"):
        purepen.penalty(critic, net, data(4, 3), kind="r1", second_derivative=second_derivative)


class Noting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, widths):
        widths.append(h.shape[1])
        return 2 * h

    @staticmethod
    def backward(ctx, g):
        return 2 * g, None


def test_a_function_fills_its_callers_list_once():
    def critic(n, x):
        h = Noting.apply(n[0](x), widths := [1])
        return n[1](h.tanh()) / sum(widths)

    assert_r1_is_right(
        critic, lambda n, x: n[1]((2 * n[0](x)).tanh()) / 5, layers((3, 4), (4, 1)), data(4, 3)
    )


class Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, draw):
        ctx.gain = float(draw())
        return x * ctx.gain

    @staticmethod
    def backward(ctx, g):
        return g * ctx.gain, None


def shuffled(h):
    order = np.arange(6)
    for _ in range(2):
        np.random.shuffle(order)
        h = h + h[:, torch.tensor(order)]
    return h


def drawing(op, *, is_checkpointed):
    def critic(n, x):
        def block(x):
            return op(n[0](x).tanh())

        np.random.seed(0)
        return n[1]((checkpoint(block, x, use_reentrant=False) if is_checkpointed else block(x)).tanh())

    return critic


@pytest.mark.parametrize("op", [shuffled, lambda h: Gain.apply(h, np.random.rand)], ids=["array", "Function"])
def test_a_checkpoint_replays_numpys_draws(op):
    critic, twin = (drawing(op, is_checkpointed=flag) for flag in (True, False))
    assert_r1_is_right(critic, twin, layers((6, 6), (6, 1)), data(8, 6))


def test_a_checkpoint_that_replays_differently_is_refused():
    rng = np.random.default_rng(0)
    critic = drawing(lambda h: Gain.apply(h, rng.random), is_checkpointed=True)
    with pytest.raises(purepen.UnsupportedCritic, match="Gain"):
        purepen.penalty(critic, layers((6, 6), (6, 1)), data(8, 6), kind="r1")
