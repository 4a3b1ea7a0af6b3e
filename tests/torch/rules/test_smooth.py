"""The closed forms for smooth activations and softmax."""

import pytest
import torch
from torch.nn import functional as F

from tests.torch.by_hand import slope
from tests.torch.rules.compare import assert_same_to_second_order, randn

SMOOTH = "Silu|Gelu|Softplus|Softmax"
ACTIVATIONS = {
    "silu": F.silu,
    "silu in place": lambda x: (F.silu(x, inplace=True), x)[1],
    "gelu": F.gelu,
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "softplus": lambda x: F.softplus(x).mul_(x),
    "sharp softplus": lambda x: F.softplus(x, 3, threshold=5),
    "F.softmax": lambda x: F.softmax(x, dim=1),
    "torch.softmax": lambda x: torch.softmax(x, -1),
    "x.softmax": lambda x: x.transpose(1, 2).softmax(dim=1),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    assert_same_to_second_order(ACTIVATIONS[name], 3 * randn(3, 4, 5), rule=SMOOTH)


@pytest.mark.parametrize("name", ["silu", "gelu", "softplus", "F.softmax"])
def test_third_derivative_for_a_critic_that_differentiates_inside(name):
    def fn(x):
        return slope(ACTIVATIONS[name](x).sin(), x)

    assert_same_to_second_order(fn, randn(3, 4, 5), rule=SMOOTH, ways=["gradient_loss", "penalty"])
