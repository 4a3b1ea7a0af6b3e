"""Whole modules, with their state and hooks, to second order in their inputs and parameters."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence

from tests.bridge.torch_to_jax import compare
from tests.bridge.torch_to_jax.compare import normal


class Recurrent(nn.Module):
    def __init__(self, layer, lengths=None):
        super().__init__()
        self.layer, self.lengths = layer, lengths

    def forward(self, x):
        if self.lengths is None:
            return self.layer(x)[0]
        return self.layer(pack_padded_sequence(x, self.lengths, enforce_sorted=False))[0].data


def hooked():
    layer = nn.Linear(2, 2)
    layer.register_forward_pre_hook(lambda module, args: args[0].sin())
    layer.register_forward_hook(lambda module, args, output: 2 * output)
    layer.register_full_backward_hook(lambda module, grad_input, grad_output: None)
    return layer


def batch_norm_used_twice():
    norm = nn.BatchNorm1d(2)
    evaluating = copy.copy(norm).eval()
    return nn.Sequential(norm, nn.Tanh(), evaluating)


MODULES = {
    "spectral norms": lambda: nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(2, 3)), parametrizations.spectral_norm(nn.Linear(3, 2))
    ),
    "batch norm": batch_norm_used_twice,
    "hooks": hooked,
    "lazy": lambda: nn.LazyLinear(2),
    "gru": lambda: Recurrent(nn.GRU(2, 2), [2, 3]),
    "lstm": lambda: Recurrent(nn.LSTM(2, 2), [3, 1]),
    "rnn": lambda: Recurrent(nn.RNN(2, 2, 2, dropout=0.5)),
    "transformer": lambda: nn.TransformerEncoderLayer(2, 2, 4, batch_first=True).eval(),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module(name):
    def build():
        torch.manual_seed(0)
        return MODULES[name]().double()

    ours, theirs, x = build(), build(), normal(3, 2, 2)
    actual = compare.jax_orders(compare.recorded(ours, x), [x], list(ours.parameters()))
    with sdpa_kernel(SDPBackend.MATH):
        expected = compare.torch_orders(theirs, [x], list(theirs.parameters()))
    compare.assert_orders_close(actual, expected, 1e-10)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_each_sample_alone_under_vmap():
    torch.manual_seed(0)
    stem = nn.Conv1d(2, 4, 2), nn.InstanceNorm1d(4, affine=True), nn.ReLU(inplace=True), nn.MaxPool1d(2)
    critic = nn.Sequential(*stem, nn.Dropout(), nn.Flatten(), nn.LayerNorm(8), nn.Linear(8, 1)).double()
    fn = torch.vmap(lambda sample: critic(sample[None]), randomness="different")
    compare.assert_matches_torch(fn, normal(3, 2, 5), parameters=critic.parameters())


def test_a_compiled_module_is_recorded_as_it_is_written():
    layer, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).double(), normal(3, 2)
    compiled = torch.compile(layer, backend="eager")
    assert compare.recorded(compiled, x).program == compare.recorded(layer, x).program
    torch.compiler.reset()  # under a bare recording, Dynamo gives up on compiled modules for good
