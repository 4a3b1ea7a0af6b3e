import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from purepen._torch.rules.fast.kernels import Convolution
from tests.torch.rules.fast.compare import assert_no_zeros_sent_back, assert_same_to_second_order, randn

GEOMETRIES = list(itertools.product([1, 2, 3], [1, 2], [1, 2], [0, 2]))


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(("stride", "dilation", "groups", "padding"), GEOMETRIES)
def test_convolution(axes, stride, dilation, groups, padding):
    conv = getattr(F, f"conv{axes}d")
    x, weight = randn(2, 4, *(7, 6, 5)[:axes]), randn(6, 4 // groups, *(3, 2, 3)[:axes])
    assert_same_to_second_order(
        lambda x, w, b: conv(x, w, b, stride, padding, dilation, groups), x, weight, randn(6)
    )


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(("stride", "dilation", "groups", "padding"), GEOMETRIES[1::3])
def test_transposed_convolution(axes, stride, dilation, groups, padding):
    def fn(x, weight):
        conv = getattr(F, f"conv_transpose{axes}d")
        return conv(x, weight, None, stride, padding, stride - 1, groups, dilation)

    assert_same_to_second_order(fn, randn(2, 4, *(5, 6, 4)[:axes]), randn(4, 3, *(3, 2, 3)[:axes]))


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", "valid", (1, 2)])
def test_padding_modes(mode, padding):
    layer = nn.Conv2d(2, 3, (4, 3), padding=padding, dilation=(1, 2), padding_mode=mode, bias=False)

    def fn(x, weight):
        return torch.func.functional_call(layer, {"weight": weight}, x)

    assert_same_to_second_order(fn, randn(2, 2, 6, 7), randn(3, 2, 4, 3))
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
def test_input_gradient_of_few_channels(size, kernel, stride, padding, monkeypatch):
    monkeypatch.setattr(Convolution, "_has_narrow_input", lambda self, g, x: True)
    conv = getattr(F, f"conv{len(size)}d")
    assert_same_to_second_order(
        lambda x, w: conv(x, w, None, stride, padding), randn(2, 3, *size), randn(4, 3, *kernel)
    )


def test_weight_and_bias_computed_from_the_input():
    def fn(x, weight):
        return F.conv2d(x, weight * x.mean().tanh(), x.mean((0, 2, 3)).sin())

    assert_same_to_second_order(fn, randn(2, 3, 5, 5), randn(3, 3, 2, 2))


DENSE = {
    "linear": F.linear,
    "@": lambda x, w, b: x @ w.T + b,
    "matmul": lambda x, w, b: torch.matmul(x, other=w.T),
    "mm": lambda x, w, b: x.flatten(0, -2).mm(w.T),
    "addmm": lambda x, w, b: torch.addmm(b, x.flatten(0, -2), w.T),
    "addmm, with a row as the bias": lambda x, w, b: b[None].addmm(x.flatten(0, -2), w.T),
}


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("shape", [(3, 4), (3, 2, 4), (3, 2, 5, 4)])
def test_linear(shape, name):
    def fn(x, weight, bias):
        return DENSE[name](x, weight, bias).mul_(2)

    methods = ("batch", "vmap") if name == "linear" else ("batch",)
    assert_same_to_second_order(fn, randn(*shape), randn(6, 4), randn(6), methods=methods, merging=True)
