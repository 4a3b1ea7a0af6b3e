"""The rules for rectifiers, pooling and padding, whose second derivative is zero."""

import pytest
import torch
from torch.nn import functional as F

import purepen
from tests.torch.rules.compare import (
    as_if_large,
    assert_no_zeros_sent_back,
    assert_reached,
    assert_same_to_second_order,
    randn,
)

RECTIFIER = "Relu|Threshold|Hardtanh|Abs"


def for_its_effect(in_place):
    def apply(x):
        in_place(x)
        return x

    return apply


IN_PLACE = {
    "F.relu(inplace)": lambda x: F.relu(x, inplace=True),
    "torch.relu_": torch.relu_,
    "x.relu_": lambda x: x.relu_(),
    "F.leaky_relu(inplace)": lambda x: F.leaky_relu(x, 0.2, True),
    "F.leaky_relu_": lambda x: F.leaky_relu_(x, 3.0),
    "F.hardtanh_": lambda x: F.hardtanh_(x, -0.5, 0.3),
    "F.relu6(inplace)": lambda x: F.relu6(x, inplace=True),
    "F.threshold_": lambda x: F.threshold_(x, 0.1, -2.0),
    "torch.abs_": torch.abs_,
    "x.abs_": lambda x: x.abs_(),
}
SPELLINGS = {
    "F.relu": F.relu,
    "torch.relu": torch.relu,
    "x.relu": lambda x: x.relu(),
    **{f"F.leaky_relu({s})": lambda x, s=s: F.leaky_relu(x, negative_slope=s) for s in (0.01, 1, 2.5, -0.3)},
    "F.hardtanh": F.hardtanh,
    "F.relu6": lambda x: F.relu6(4 * x),
    "F.threshold": lambda x: F.threshold(x, 0.0, 0.7),
    "torch.threshold": lambda x: torch.threshold(x, -0.2, 0),
    "torch.abs": torch.abs,
    "x.abs": lambda x: x.abs(),
    "abs": abs,
    **{name: for_its_effect(op) for name, op in IN_PLACE.items()},
}


def with_kinks():
    x = randn(3, 4, 5)
    x[:, :, 0] = torch.tensor([0.0, 0.0, 1.0, -1.0])
    return x


@pytest.mark.parametrize("name", SPELLINGS)
def test_matches_torch_on_and_off_the_kinks(name):
    assert_reached(RECTIFIER, assert_same_to_second_order(SPELLINGS[name], with_kinks(), rule=RECTIFIER))


@pytest.mark.parametrize("name", SPELLINGS)
def test_on_few_elements(name):
    assert_same_to_second_order(
        SPELLINGS[name], with_kinks(), rule=RECTIFIER, ways=["penalty"], is_large=False
    )


def test_in_place_on_a_view():
    """torch hides the op's node within that of the view's base, where it keeps its own derivative."""
    assert_same_to_second_order(for_its_effect(lambda x: x[:, 1:3].relu_()), with_kinks(), rule=None)


@pytest.mark.parametrize("name", SPELLINGS)
def test_sends_no_zeros_back(name):
    assert_no_zeros_sent_back(SPELLINGS[name], randn(3, 4, 5))


@pytest.mark.parametrize("name", SPELLINGS)
def test_nan_and_infinity_pass_as_in_torch(name):
    x = torch.tensor([[1.0, torch.nan, -torch.inf, torch.inf]], requires_grad=True)

    def derivatives(grad):
        g = torch.full_like(x, 2.0, requires_grad=True)
        (gradient,) = grad(SPELLINGS[name](x * 1), x, g, create_graph=True)
        return gradient, torch.autograd.grad(gradient.sum(), g)

    with as_if_large():
        ours = derivatives(purepen.autograd.grad)
    torch.testing.assert_close(ours, derivatives(torch.autograd.grad), equal_nan=True)


@pytest.mark.parametrize("channels", [1, 4])
def test_prelu(channels):
    assert_same_to_second_order(F.prelu, randn(3, 4, 5), randn(channels), rule="Prelu")
    assert_no_zeros_sent_back(lambda x: F.prelu(x, randn(channels)), randn(3, 4, 5))


@pytest.mark.parametrize(
    "fn",
    [lambda x: F.leaky_relu(x, 0.2).mul_(-2), lambda x: x.add_(F.relu(x))],
    ids=["leaky relu's output", "relu's input"],
)
def test_what_torch_lets_one_overwrite_can_still_be_overwritten(fn):
    assert_same_to_second_order(fn, randn(3, 4), rule="Relu")


def op(name, axes):
    return getattr(F, f"{name}{axes}d")


WINDOWS = {
    "average": lambda x, n: op("avg_pool", n)(x, 2),
    "average, padded": lambda x, n: op("avg_pool", n)(x, 3, 2, 1, True, False),
    "average, by name": lambda x, n: op("avg_pool", n)(x, kernel_size=[3] * n, stride=1, padding=1),
    "adaptive average": lambda x, n: op("adaptive_avg_pool", n)(x, 3),
    "max": lambda x, n: op("max_pool", n)(x, 2),
    "max, overlapping": lambda x, n: op("max_pool", n)(x, 3, 1, 1),
    "max, dilated": lambda x, n: op("max_pool", n)(x, 2, stride=2, dilation=2, ceil_mode=True),
    "torch's max": lambda x, n: getattr(torch, f"max_pool{n}d")(x, 2),
    "adaptive max": lambda x, n: op("adaptive_max_pool", n)(x, 3),
    "reflect": lambda x, n: F.pad(x, (2, 1) * n, "reflect"),
    "replicate": lambda x, n: F.pad(x, (0, 3) * n, mode="replicate"),
}


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("name", WINDOWS)
def test_pooling_and_padding_match_torch_and_send_no_zeros_back(name, axes):
    x = randn(2, 3, *(7, 5, 4)[:axes])
    assert_same_to_second_order(lambda x: WINDOWS[name](x, axes), x, rule="Pool|Pad")
    assert_no_zeros_sent_back(lambda x: WINDOWS[name](x, axes), x)


def test_max_pool_breaks_ties_as_torch_does():
    assert_same_to_second_order(lambda x: F.max_pool2d(x, 2), randn(2, 3, 4, 4).round(), rule="MaxPool")


def test_adaptive_pool_may_keep_an_axis():
    assert_same_to_second_order(lambda x: F.adaptive_avg_pool2d(x, (None, 2)), randn(2, 3, 4, 5), rule="Pool")
