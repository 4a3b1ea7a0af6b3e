"""Critics that ordinary autograd takes and `torch.func` refuses, and compiled ones."""

import torch
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from tests.torch.critics.harness import USE_BATCH, Case, Feature, around, op_case, quietly, torchscript

TOKENS = (3, 5, 4)
LENGTHS = torch.tensor([5, 2, 4])


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 4), nn.LeakyReLU(0.2))


def wrapped(name, op, layer=block):
    return Case(name, lambda: around(op, layer=layer()), lambda: around(call, layer=layer()))


def call(hidden, layer):
    return layer(hidden)


def checkpoints(reentrant):
    return [
        wrapped("one block", lambda hidden, layer: checkpoint(layer, hidden, use_reentrant=reentrant)),
        wrapped(
            "sequential",
            lambda hidden, layer: checkpoint_sequential(layer, 2, hidden, use_reentrant=reentrant),
        ),
    ]


def normalised(name, layer):
    def op(hidden, layer):
        return layer(hidden.mT).mT

    return Case(name, lambda: around(op, layer=layer()), shape=TOKENS, interacts=True, batch_norm=True)


def without_cudnn(hidden, layer):
    with torch.backends.cudnn.flags(enabled=False):
        return layer(hidden)[0]


def recurrent(cls):
    def build(op):
        return lambda: around(op, layer=cls(4, 2, batch_first=True, bidirectional=True))

    return Case(cls.__name__, build(lambda hidden, layer: layer(hidden)[0]), build(without_cudnn), (3, 3, 4))


def packed(hidden, lengths, layer):
    sequence = rnn.pack_padded_sequence(hidden, lengths.cpu(), batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(layer(sequence)[0], batch_first=True, total_length=5)[0]


def padded(hidden, lengths, layer):
    return without_cudnn(hidden, layer) * (torch.arange(5) < lengths[:, None])[..., None]


def branch(hidden):
    return torch.stack([row.sin() if row.sum() > 0 else row**2 for row in hidden])


def branchless(hidden):
    return torch.where(hidden.sum(1, keepdim=True) > 0, hidden.sin(), hidden**2)


def warmed_up(module):
    """TorchScript swaps in its own derivatives after a few runs."""
    for rows in (3, 3, 3, 1, 1, 1):
        module(torch.zeros(rows, 4, requires_grad=True))
    return module


def scripted():
    with quietly():
        return warmed_up(torchscript().script(block()))


def traced():
    with quietly():
        return warmed_up(torchscript().trace(block(), torch.zeros(2, 4), check_trace=False))


def compiled_in_place():
    critic = around(torch.sin)
    critic.compile(backend="aot_eager")
    return critic


FEATURES = [
    Feature("Activation checkpointing, reentrant", "raises raises yes yes yes", checkpoints(True)),
    Feature("Activation checkpointing, non-reentrant", "yes raises yes yes yes", checkpoints(False)),
    Feature(
        "Batch norm in training mode",
        "yes raises yes yes yes",
        [
            normalised("with momentum", lambda: nn.BatchNorm1d(4)),
            normalised("cumulative", lambda: nn.BatchNorm1d(4, momentum=None)),
        ],
    ),
    Feature(
        "GRU, LSTM, RNN", "yes raises yes yes yes", [recurrent(cls) for cls in (nn.GRU, nn.LSTM, nn.RNN)]
    ),
    Feature(
        "Packed sequences",
        "yes raises yes raises yes",
        [
            Case(
                "GRU",
                lambda: around(packed, layer=nn.GRU(4, 4, batch_first=True)),
                lambda: around(padded, layer=nn.GRU(4, 4, batch_first=True)),
                TOKENS,
                (LENGTHS,),
                culprit=USE_BATCH,
            )
        ],
    ),
    Feature(
        "Python branches on data",
        "yes raises yes raises yes",
        [op_case("if", branch, branchless, shape=(6, 4), culprit=USE_BATCH)],
    ),
    Feature(
        "A `torch.compile`d module",
        "raises raises/yes yes yes yes",
        [
            Case("wrapped", lambda: torch.compile(block(), backend="aot_eager"), block),
            Case("one graph", lambda: torch.compile(block(), backend="aot_eager", fullgraph=True), block),
            Case("in place", compiled_in_place, lambda: around(torch.sin)),
        ],
    ),
    Feature(
        "TorchScript",
        "yes raises/wrong yes yes yes",
        [
            Case("scripted", scripted, block),
            Case("traced", traced, block),
            Case("inside", lambda: around(call, layer=scripted()), lambda: around(call, layer=block())),
        ],
    ),
]
