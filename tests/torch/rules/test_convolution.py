"""The rule for convolutions, in every geometry."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import purepen
from tests.torch.rules.compare import (
    as_if_large,
    assert_no_zeros_sent_back,
    assert_same_to_second_order,
    randn,
    rules_reached,
)

CONVOLUTION = "ConvolutionBackward0"
GEOMETRIES = list(itertools.product([1, 2, 3], [1, 2], [1, 2], [0, 2]))


def assert_right(fn, x, *weights):
    assert CONVOLUTION in assert_same_to_second_order(fn, x, *weights, rule=CONVOLUTION)


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(("stride", "dilation", "groups", "padding"), GEOMETRIES)
def test_convolution(axes, stride, dilation, groups, padding):
    conv = getattr(F, f"conv{axes}d")
    x, weight = randn(2, 4, *(7, 6, 5)[:axes]), randn(6, 4 // groups, *(3, 2, 3)[:axes])
    assert_right(lambda x, w, b: conv(x, w, b, stride, padding, dilation, groups), x, weight, randn(6))


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(("stride", "dilation", "groups", "padding"), GEOMETRIES[1::3])
def test_transposed_convolution(axes, stride, dilation, groups, padding):
    def fn(x, weight):
        conv = getattr(F, f"conv_transpose{axes}d")
        return conv(x, weight, None, stride, padding, stride - 1, groups, dilation)

    assert_right(fn, randn(2, 4, *(5, 6, 4)[:axes]), randn(4, 3, *(3, 2, 3)[:axes]))


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", "valid", (1, 2)])
def test_padding_modes(mode, padding):
    layer = nn.Conv2d(2, 3, (4, 3), padding=padding, dilation=(1, 2), padding_mode=mode, bias=False)

    def fn(x, weight):
        return torch.func.functional_call(layer, {"weight": weight}, x)

    assert_right(fn, randn(2, 2, 6, 7), randn(3, 2, 4, 3))
    assert_no_zeros_sent_back(lambda x: fn(x, randn(3, 2, 4, 3)), randn(2, 2, 6, 7))


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "padding"),
    [
        ((11,), (5,), (2,), (2,)),
        ((9,), (2,), (3,), (0,)),
        ((8,), (3,), (2,), (4,)),
        ((8, 9), (4, 3), (2, 1), (1, 0)),
        ((13, 8), (4, 4), (4, 3), (0, 3)),
        ((6, 5, 7), (4, 1, 3), (2, 2, 3), (1, 0, 1)),
    ],
)
def test_strides_that_skip_some_of_the_input(size, kernel, stride, padding):
    conv = getattr(F, f"conv{len(size)}d")
    assert_right(lambda x, w: conv(x, w, None, stride, padding), randn(2, 3, *size), randn(4, 3, *kernel))


def test_weight_and_bias_computed_from_the_input():
    def fn(x, weight):
        return F.conv2d(x, weight * x.mean().tanh(), x.mean((0, 2, 3)).sin())

    assert_same_to_second_order(fn, randn(2, 3, 5, 5), randn(3, 3, 2, 2), rule=CONVOLUTION)


@pytest.mark.parametrize("wanted", [(0, 1), (1,), (2,), (0, 1, 2)])
@pytest.mark.parametrize("conv", [partial(F.conv2d, groups=2), partial(F.conv_transpose2d, groups=2)])
def test_gradients_by_the_weight_and_the_bias(conv, wanted):
    tensors = [t.requires_grad_() for t in (randn(2, 4, 5, 5), randn(4, 2, 3, 2), randn(4))]

    def second(grad):
        found = grad(conv(*tensors).sin().sum(), [tensors[n] for n in wanted], create_graph=True)
        return torch.autograd.grad(sum(g.sin().sum() for g in found), tensors)

    with as_if_large(), rules_reached() as reached:
        torch.testing.assert_close(second(purepen.autograd.grad), second(torch.autograd.grad))
    assert reached == {CONVOLUTION}
