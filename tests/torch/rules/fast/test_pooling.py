import pytest
import torch
from torch.nn import functional as F

from tests.torch.rules.fast.compare import assert_no_zeros_sent_back, assert_same_to_second_order, randn


def op(name, axes):
    return getattr(F, f"{name}{axes}d")


CASES = {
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
@pytest.mark.parametrize("name", CASES)
def test_matches_torch_and_sends_no_zeros_back(name, axes):
    x = randn(2, 3, *(7, 5, 4)[:axes])
    assert_same_to_second_order(lambda x: CASES[name](x, axes), x)
    assert_no_zeros_sent_back(lambda x: CASES[name](x, axes), x)


def test_max_pool_breaks_ties_as_torch_does():
    assert_same_to_second_order(lambda x: F.max_pool2d(x, 2), randn(2, 3, 4, 4).round())


def test_adaptive_pool_may_keep_an_axis():
    assert_same_to_second_order(lambda x: F.adaptive_avg_pool2d(x, (None, 2)), randn(2, 3, 4, 5))
