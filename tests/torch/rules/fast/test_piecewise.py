import pytest
import torch
from torch.nn import functional as F

from purepen._torch import arrays
from purepen._torch.rules.fast import piecewise
from tests.torch.rules.fast.compare import (
    assert_no_zeros_sent_back,
    assert_same_to_second_order,
    randn,
    under_rules,
)


def for_its_effect(in_place):
    def apply(x):
        in_place(x)
        return x

    return apply


IN_PLACE = {
    "F.relu(inplace)": lambda x: F.relu(x, inplace=True),
    "torch.relu_": torch.relu_,
    "x.relu_": lambda x: x.relu_(),
    "relu_ on a view": lambda x: x[:, 1:3].relu_(),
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


@pytest.fixture(params=["small", "large"], autouse=True)
def _either_size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(arrays, "SMALL", 0)


def with_kinks():
    x = randn(3, 4, 5)
    x[:, :, 0] = torch.tensor([0.0, 0.0, 1.0, -1.0])
    return x


@pytest.mark.parametrize("name", SPELLINGS)
def test_matches_torch_on_and_off_the_kinks(name):
    assert_same_to_second_order(SPELLINGS[name], with_kinks())


@pytest.mark.parametrize("name", SPELLINGS)
def test_sends_no_zeros_back(name):
    assert_no_zeros_sent_back(SPELLINGS[name], randn(3, 4, 5))


@pytest.mark.parametrize("name", SPELLINGS)
def test_nan_and_infinity_pass_as_in_torch(name):
    x = torch.tensor([[1.0, torch.nan, -torch.inf, torch.inf]], requires_grad=True)
    with under_rules():
        ours = SPELLINGS[name](x * 1)
    torch.testing.assert_close(ours, SPELLINGS[name](x * 1), equal_nan=True)


@pytest.mark.parametrize("channels", [1, 4])
def test_prelu(channels):
    assert_same_to_second_order(F.prelu, randn(3, 4, 5), randn(channels))


@pytest.mark.parametrize(
    "fn",
    [lambda x: F.leaky_relu(x, 0.2).mul_(-2), lambda x: x.add_(F.relu(x))],
    ids=["leaky relu's output", "relu's input"],
)
def test_what_torch_lets_one_overwrite_can_still_be_overwritten(fn):
    assert_same_to_second_order(fn, randn(3, 4))


def test_every_rule_has_a_case():
    used = set()
    x = randn(3, 4).requires_grad_()
    for fn in (*SPELLINGS.values(), lambda x: F.prelu(x, randn(1)), lambda x: x.prelu(randn(1))):
        with under_rules() as accepted:
            fn(x * 1)
        used |= accepted
    assert used >= {op for rule in piecewise.RULES for op in rule.ops}
