"""A recurrent layer reaches the oracle unrolled. Compiled whole, 32 steps of one take minutes."""

from unittest import mock

import jax
import pytest
import torch
from torch import nn

import purepen


@pytest.mark.parametrize("is_recurrent", [True, False])
def test_only_an_unrolled_loop_runs_op_by_op(is_recurrent):
    lstm, stack = nn.LSTM(2, 2, batch_first=True), nn.Sequential(*(nn.Linear(2, 2) for _ in range(9)))
    critic = (lambda lstm, x: lstm(x)[0], lstm) if is_recurrent else (stack, None)
    with mock.patch.object(jax, "jit", wraps=jax.jit) as jit:
        assert purepen.crosscheck(*critic, torch.randn(2, 12, 2), kind="r1").ok
    compiled = [call.args[0].__module__ for call in jit.call_args_list if call.args]
    assert any(name.endswith("solver") for name in compiled) != is_recurrent
