"""Checks for the kernels that an ordinary float64 call on a CPU does not reach.

A CUDA-only op is given a stand-in CPU kernel made of plain ops. That checks the translation against the
op's real schema and its documented meaning, not against a GPU.
"""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from purepen._bridge.torch_to_jax.record import Recording
from tests.bridge.torch_to_jax import compare
from tests.bridge.torch_to_jax.compare import normal

aten = torch.ops.aten


def mkldnn_lstm() -> Recording:
    """The kernel is float32 only, so its program is compared with the unfused layer at that precision."""
    torch.manual_seed(0)
    first = nn.LSTM(2, 3, batch_first=True, bidirectional=True)
    second = nn.LSTM(6, 2, bias=False)

    def fn(x, cell):
        y, state = first(x, (cell.tanh(), cell))
        return second(y)[0], *state

    def unfused(*inputs):
        with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False):
            return fn(*inputs)

    inputs = normal(2, 4, 2, dtype=torch.float32), normal(2, 2, 3, dtype=torch.float32)
    parameters = [*first.parameters(), *second.parameters()]
    return compare.assert_matches_torch(fn, *inputs, parameters=parameters, reference=unfused, tolerance=1e-5)


def embedding_bag_inside_a_function() -> Recording:
    words = torch.tensor([[0, 2], [2, 1]])

    class Bag(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return F.embedding_bag(words, 2 * weight)

    return compare.assert_matches_torch(Bag.apply, normal(3, 2), reference=lambda w: 2 * w[words].mean(1))


def with_stand_in(name: str, plain: Callable, shapes: list[tuple], *options, compared: int = 1) -> Recording:
    op = getattr(aten, name).default

    def kernel(*args, **kwargs):
        results = compare.as_list(plain(*args, **kwargs))
        spare = [0 if str(r.type) == "int" else torch.empty(0) for r in op._schema.returns[len(results) :]]
        return (*results, *spare) if spare else results[0]

    torch.manual_seed(0)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, kernel, "CPU")
        return compare.assert_matches_torch(
            lambda *inputs: compare.as_list(op(*inputs, *options))[:compared],
            *(normal(*shape) for shape in shapes),
            reference=lambda *inputs: plain(*inputs, *options),
        )


def _attention(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, mask)


def _causal_flash(q, k, v, *_):
    return _attention(q, k, v, torch.ones(2, 3, dtype=torch.bool).tril(1))


def _causal_biased(q, k, v, bias, *_):
    return _attention(q, k, v, bias.masked_fill(torch.ones(2, 3, dtype=torch.bool).triu(1), -torch.inf))


def _cell(cell, from_input, from_hidden, state, input_bias, hidden_bias):
    """torch's own cell, whose weights are the identity, so that it is handed the gates."""
    gates, size = from_input.shape[1], state.shape[1]
    identity, nothing = torch.eye(gates, dtype=state.dtype), state.new_zeros(gates, size)
    return cell(from_input, state, identity, nothing, input_bias, hidden_bias + from_hidden[0])


def _lstm_cell(x, cell, *weights):
    return torch.lstm_cell(x, (cell, cell), *weights)


def _batch_norm(x, weight, bias, mean, var, training, momentum, eps):
    return F.batch_norm(x, mean, var, weight, bias, training, momentum, eps)


def _bilinear_sample(x, grid):
    """The tent function's form, which torch can differentiate twice."""
    rows, columns = (
        F.relu(1 - ((grid[..., [axis]] + 1) / 2 * (size - 1) - torch.arange(size)).abs())
        for axis, size in ((1, x.shape[2]), (0, x.shape[3]))
    )
    return torch.einsum("nchw,nijh,nijw->ncij", x, rows, columns)


_QKV = [(1, 2, 2, 2), (1, 2, 3, 2), (1, 2, 3, 2)]
_STAND_INS = {
    "_scaled_dot_product_flash_attention.default": (_causal_flash, _QKV, 0.0, True),
    "_scaled_dot_product_efficient_attention": (_causal_biased, [*_QKV, (2, 3)], True, 0.0, True),
    "_scaled_dot_product_cudnn_attention": (
        _causal_biased,
        _QKV,
        torch.eye(2, 3, device="cpu").double(),
        True,
        0.0,
        True,
    ),
    "_thnn_fused_gru_cell": (partial(_cell, torch.gru_cell), [(1, 6), (1, 6), (1, 2), (6,), (6,)]),
    "cudnn_batch_norm": (_batch_norm, [(3, 2, 2), (2,), (2,)], None, None, True, 0.1, 1e-3),
    "cudnn_grid_sampler": (_bilinear_sample, [(1, 2, 3, 4), (1, 3, 2, 2)]),
}

KERNELS: dict[str, Callable[[], Recording]] = {
    "mkldnn_rnn_layer": mkldnn_lstm,
    "_embedding_bag_forward_only": embedding_bag_inside_a_function,
    "_thnn_fused_lstm_cell": partial(
        with_stand_in,
        "_thnn_fused_lstm_cell",
        partial(_cell, _lstm_cell),
        [(1, 8), (1, 8), (1, 2), (8,), (8,)],
        compared=2,
    ),
    **{op: partial(with_stand_in, op.removesuffix(".default"), *rest) for op, rest in _STAND_INS.items()},
}
