"""The rules for CUDA's own nodes. On a CPU, stand-in kernels give the real node types and saved values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

import purepen
from purepen._torch.compat import private

from .harness import (
    assert_matches_finite_differences,
    assert_same,
    case,
    flat,
    leaves,
    natively,
    on_nodes,
    penalty_gradients,
)

aten = torch.ops.aten
LAYERS = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")


def layers(x, weights, stride, hx, cx, mode, count, batch_first, bidirectional, sizes):
    rest = (hx, cx) if mode == 2 else hx, weights, stride >= 4, count, 0.0, True, bidirectional
    return LAYERS[mode](x, torch.tensor(sizes), *rest) if sizes else LAYERS[mode](x, *rest, batch_first)


def cudnn_rnn(
    x, weights, stride, _, hx, cx, mode, size, projection, count, batch_first, p, train, both, sizes, state
):
    output, hy, *cy = layers(x, weights, stride, hx, cx, mode, count, batch_first, both, sizes)
    return output.contiguous(), hy, cy[0] if cy else x.new_empty(0), x.new_empty(0), x.new_empty(0)


def cudnn_rnn_backward(x, weights, stride, _, hx, cx, output, *rest):
    *given, mode, _, _, count, batch_first, _, _, both, sizes, _, _, _ = rest
    with private.with_autograd(), torch.enable_grad():
        x, hx, cx, *weights = leaves([t.detach() for t in (x, hx, hx if cx is None else cx, *weights)])
        outputs = layers(x, weights, stride, hx, cx, mode, count, batch_first, both, sizes)
        total = sum((y * g.detach()).sum() for y, g in zip(outputs, given, strict=False) if g is not None)
        found = torch.autograd.grad(total, [x, hx, cx, *weights], materialize_grads=True)
    return *found[:3], list(found[3:])


def lstm_cell(from_input, from_hidden, c, input_bias, hidden_bias):
    admit, forget, new, emit = (from_input + input_bias + from_hidden + hidden_bias).chunk(4, 1)
    c = forget.sigmoid() * c + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * c.tanh(), c, c.new_empty(0)


def gru_cell(from_input, from_hidden, h, input_bias, hidden_bias):
    (r, z, n), (hr, hz, hn) = (from_input + input_bias).chunk(3, 1), (from_hidden + hidden_bias).chunk(3, 1)
    return torch.lerp((n + (r + hr).sigmoid() * hn).tanh(), h, (z + hz).sigmoid()), h.new_empty(0)


STAND_INS = {
    "_cudnn_rnn": cudnn_rnn,
    "_cudnn_rnn_backward": cudnn_rnn_backward,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_gru_cell": gru_cell,
    "cudnn_grid_sampler": lambda x, grid: torch.grid_sampler_2d(x, grid, 0, 0, True),
    "cudnn_grid_sampler_backward": lambda x, grid, g: aten.grid_sampler_2d_backward(
        g, x, grid, 0, 0, True, [True, True]
    ),
    "_cudnn_ctc_loss": lambda log_probs, *_: (log_probs.sum((0, 2)), torch.ones_like(log_probs)),
}


@pytest.fixture(autouse=True)
def stand_ins():
    with torch.device("cpu"), torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in STAND_INS.items():
            library.impl(name, kernel, "CPU")
        yield


def stack(module, lengths=None, used=slice(None), fused=True):
    """`module` as a function of its input, state and weights, with the arguments that torch gives cuDNN."""
    mode = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"].index(module.mode)
    count, both, size = module.num_layers, module.bidirectional, module.hidden_size
    shapes = [p.shape for p in module.parameters()]
    rows = count * (1 + both)

    def fn(x, hx, cx, *weights):
        sizes, batch_first, cx = [], module.batch_first and not lengths, cx if mode == 2 else None
        if lengths:
            x, sizes = rnn.pack_padded_sequence(x, lengths, module.batch_first)[:2]
        sizes, stride = list(map(int, sizes)), len(weights) // rows
        if not fused:
            return flat(*layers(x, weights, stride, hx, cx, mode, count, batch_first, both, sizes)[used])
        settings = mode, size, module.proj_size, count, batch_first, module.dropout, True, both, sizes, None
        outputs = torch._cudnn_rnn(x, weights, stride, None, hx, cx, *settings)[: 3 if mode == 2 else 2]
        assert outputs[0].grad_fn.name() == "CudnnRnnBackward0"
        return flat(*outputs[used])

    data = (3, 4, 2) if module.batch_first else (4, 3, 2)
    return case(fn, data, (rows, 3, module.proj_size or size), (rows, 3, size), *shapes)


@pytest.mark.parametrize("used", [slice(None), slice(1), slice(-1, None)], ids=["all", "output", "state"])
@pytest.mark.parametrize("lengths", [None, [4, 2, 1]])
@pytest.mark.parametrize(
    "module",
    [
        nn.RNN(2, 3, batch_first=True),
        nn.RNN(2, 3, 2, nonlinearity="relu", bias=False),
        nn.GRU(2, 3, 2, bidirectional=True),
        nn.LSTM(2, 3, batch_first=True, bidirectional=True),
        nn.LSTM(2, 3, 2, bias=False, proj_size=2),
        nn.LSTM(2, 3, 2, bidirectional=True, proj_size=1),
    ],
    ids=str,
)
def test_a_stack_of_recurrent_layers(module, lengths, used):
    ours, theirs = stack(module, lengths, used), stack(module, lengths, used, fused=False)
    inputs = ours.inputs()
    assert_same(on_nodes(ours.fn, inputs), natively(theirs.fn, inputs))
    assert_same(penalty_gradients(ours.fn, inputs), penalty_gradients(theirs.fn, inputs))


def test_a_stack_to_third_order():
    assert_matches_finite_differences(stack(nn.LSTM(2, 3, 2)))


def test_a_stack_whose_input_alone_is_asked_for():
    def by_weights(case):
        x, *rest = leaves(case.inputs())
        (g,) = purepen.autograd.grad(case.fn(x, *rest).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(g.square().sum(), rest)

    assert_same(*(by_weights(stack(nn.LSTM(2, 3, 2), fused=fused)) for fused in (True, False)))


def test_dropout_between_recurrent_layers_is_refused():
    dropping = stack(nn.GRU(2, 3, 2, dropout=0.5))
    with pytest.raises(purepen.UnsupportedCritic, match=r"cudnn.flags\(enabled=False\)"):
        on_nodes(dropping.fn, dropping.inputs())


@pytest.mark.parametrize(("op", "gates"), [(aten._thnn_fused_lstm_cell, 12), (aten._thnn_fused_gru_cell, 9)])
def test_the_fused_cells_need_no_rule(op, gates):
    def fn(*inputs):
        *state, _ = op(*inputs)
        assert state[0].grad_fn.name().startswith("ThnnFused")
        return flat(*state)

    assert_matches_finite_differences(case(fn, (2, gates), (2, gates), (2, 3), (gates,), (gates,)))


@pytest.mark.parametrize("is_fixed", [False, True])
def test_grid_sampler(is_fixed):
    fixed = torch.linspace(-1.2, 1.2, 24, dtype=torch.float64).view(2, 3, 2, 2)

    def sampling(sample):
        return case(lambda x, grid: sample(x, fixed if is_fixed else grid), (2, 2, 3, 4), fixed.shape)

    ours, theirs = (
        sampling(torch.cudnn_grid_sampler),
        sampling(lambda *xs: F.grid_sample(*xs, align_corners=True)),
    )
    assert ours.fn(*leaves(ours.inputs())).grad_fn.name() == "CudnnGridSamplerBackward0"
    assert_same(penalty_gradients(ours.fn, ours.inputs()), penalty_gradients(theirs.fn, ours.inputs()))
    assert_matches_finite_differences(ours)


def test_ctc_is_refused():
    def fn(x):
        return torch._cudnn_ctc_loss(x, torch.tensor([1], dtype=torch.int32), [3], [1], 0, True, False)[0]

    with pytest.raises(purepen.UnsupportedCritic, match="int64 targets"):
        on_nodes(fn, [torch.zeros(3, 1, 2)])
