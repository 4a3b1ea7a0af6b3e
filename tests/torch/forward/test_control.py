"""torch's control-flow operators, whose own second derivatives are missing or silently wrong."""

import subprocess
import sys

import pytest
import torch
from torch import _higher_order_ops as operators

from tests.torch.by_hand import assert_r1_is_right, data, layers


def scanned(h):
    return operators.scan(
        lambda state, row: ((state + row).tanh(), state.clone()), torch.zeros_like(h), torch.stack([h, 2 * h])
    )[0]


def looped(h):
    return operators.while_loop(lambda n, h: n < 2, lambda n, h: (n + 1, h.sin()), (torch.tensor(0), h))[1]


CASES = {
    "scan": (scanned, lambda h: (h.tanh() + 2 * h).tanh()),
    "while_loop": (looped, lambda h: h.sin().sin()),
    "cond": (lambda h: torch.cond(h.sum() > -99, lambda h: h.sin(), lambda h: h.cos(), (h,)), torch.sin),
    "map": (lambda h: sys.modules["torch._higher_order_ops.map"].map(lambda row: row.sin(), h), torch.sin),
}


@pytest.mark.parametrize("name", CASES)
def test_each_equals_the_python_that_it_stands_for(name):
    pytest.importorskip("torch._higher_order_ops.map")
    critic, twin = (lambda n, x, op=op: n[1](op(n[0](x)).sin()) for op in CASES[name])
    assert_r1_is_right(critic, twin, layers((3, 4), (4, 1)), data(4, 3))


def test_one_that_loads_dynamo_in_a_processes_first_call():
    code = f"import {__name__} as tests; tests.test_each_equals_the_python_that_it_stands_for('scan')"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
