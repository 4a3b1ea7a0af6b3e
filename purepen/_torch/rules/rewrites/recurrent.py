"""Recurrent layers, one step at a time.

cuDNN's layers have no second derivative, the CPU's add in place where `vmap` cannot, and none can read
a packed sequence's batch sizes under `torch.func`.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Argument, autocasts
from purepen._torch.compat.private import is_tracing
from purepen._torch.rules.common import transformed
from purepen._torch.rules.rewrites.cells import Cell, State, gru, initial_state, linear, lstm, relu, tanh
from purepen._torch.rules.rewrites.packing import host_counts
from purepen._torch.rules.rule import Rule


class _Weights(NamedTuple):
    """One direction of one layer."""

    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None
    projection: Tensor | None = None

    @classmethod
    def from_flat(cls, flat: Sequence[Tensor], has_biases: bool) -> "_Weights":
        return cls(*flat) if has_biases else cls(flat[0], flat[1], None, None, *flat[2:])


def _scan(
    cell: Cell, weights: _Weights, data: Tensor, sizes: list[int], state: State, reverse: bool
) -> tuple[Tensor, State]:
    """Run one direction of one layer over packed rows, of which step `t` has `sizes[t]`."""
    steps = linear(data, weights.w_ih, weights.b_ih).split(sizes)
    outputs = []
    for step in steps[::-1] if reverse else steps:
        size = step.shape[0]
        everyone = size == state[0].shape[0]
        active = state if everyone else tuple(part[:size] for part in state)
        active = cell(step, linear(active[0], weights.w_hh, weights.b_hh), active)
        if weights.projection is not None:
            active = (linear(active[0], weights.projection), active[1])
        outputs.append(active[0])
        state = (
            active
            if everyone
            else tuple(
                torch.cat([new, old[size:].to(new.dtype)]) for new, old in zip(active, state, strict=True)
            )
        )
    return torch.cat(outputs[::-1] if reverse else outputs), state


def _stack(
    cell: Cell,
    data: Tensor,
    sizes: list[int],
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Run every layer over packed rows. Returns the output rows, then the parts of the final state."""
    directions = (False, True) if bidirectional else (False,)
    count = len(params) // (num_layers * len(directions))
    weights = (_Weights.from_flat(params[i : i + count], has_biases) for i in range(0, len(params), count))
    initial = zip(*(part.unbind() for part in initial_state(hx)), strict=True)
    final = []
    for layer in range(num_layers):
        if layer and train and dropout:
            data = F.dropout(data, dropout)
        runs = [_scan(cell, next(weights), data, sizes, next(initial), reverse) for reverse in directions]
        data = torch.cat([output for output, _ in runs], -1)
        final += [state for _, state in runs]
    return data, *(torch.stack(parts) for parts in zip(*final, strict=True))


def _left_to_torch(
    cell: Cell, input: Tensor, size: int, hx: Tensor | Sequence[Tensor], params: Sequence[Tensor]
) -> bool:
    state = (hx,) if isinstance(hx, Tensor) else hx
    if any(part.ndim != 3 or part.shape[1] != size for part in state):
        return True
    if not input.is_cpu or transformed(input, *state, *params):
        return False
    # oneDNN's LSTM is right, but it runs the forward pass again to differentiate twice, which is slower.
    return cell is not lstm or autocasts(input)


def _padded_layers(
    cell: Cell,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    if input.ndim != 3 or input.numel() == 0:
        return NotImplemented
    input = input.transpose(0, 1) if batch_first else input
    length, size, _ = input.shape
    if _left_to_torch(cell, input, size, hx, params):
        return NotImplemented
    data, *state = _stack(
        cell,
        input.flatten(0, 1),
        [size] * length,
        hx,
        params,
        has_biases,
        num_layers,
        dropout,
        train,
        bidirectional,
    )
    output = data.unflatten(0, (length, size))
    return output.transpose(0, 1) if batch_first else output, *state


def _packed_layers(
    cell: Cell,
    data: Tensor,
    batch_sizes: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    sizes = host_counts(batch_sizes)
    if sizes is None or _left_to_torch(cell, data, sizes[0], hx, [*params, batch_sizes]):
        return NotImplemented
    return _stack(cell, data, sizes, hx, params, has_biases, num_layers, dropout, train, bidirectional)


def _is_packed(args: Sequence[Argument], kwargs: dict[str, Argument]) -> bool:
    """Tell the op's two overloads apart, which differ in whether batch sizes come second."""
    return "batch_sizes" in kwargs or (len(args) > 1 and getattr(args[1], "dtype", None) == torch.int64)


def _layers(cell: Cell, *args: Argument, **kwargs: Argument) -> tuple[Tensor, ...]:
    return (_packed_layers if _is_packed(args, kwargs) else _padded_layers)(cell, *args, **kwargs)


def _first_order(op: Function, cell: Cell, *args: Argument, **kwargs: Argument) -> tuple[Tensor, ...]:
    """The native op, made fit for a backward pass."""
    if is_tracing():  # Inductor cannot compile the fused layers
        return _layers(cell, *args, **kwargs)
    if not any(getattr(value, "is_cuda", False) for value in (*args[:1], *kwargs.values())):
        return NotImplemented
    if kwargs:
        return _layers(cell, *args, **kwargs)
    at = 3 if _is_packed(args, kwargs) else 2
    weights, has_biases, num_layers, dropout, train = args[at : at + 5]
    # cuDNN has a backward pass only in training mode, which without dropout is the same function.
    args = (*args[:at], weights, has_biases, num_layers, 0.0, True, *args[at + 5 :])
    drops = train and dropout and num_layers > 1
    if not drops and len({weight.untyped_storage().data_ptr() for weight in weights}) == 1:
        return op(*args)
    with warnings.catch_warnings():  # it packs copies of the weights itself, and no caller can help that
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        return layer_by_layer(op, dropout, *args) if drops else op(*args)


def layer_by_layer(op: Function, dropout: float, data: Tensor, *args: Argument) -> tuple[Tensor, ...]:
    """`op(data, *args)` with torch's dropout between the layers.

    cuDNN's dropout draws from a state of its own, so rewinding the generator does not repeat its masks.
    """
    sizes = args[:1] if _is_packed((data, *args), {}) else ()
    hx, weights, has_biases, num_layers, *settings = args[len(sizes) :]
    count, finals = len(weights) // num_layers, []
    for layer, state in enumerate(zip(*(part.chunk(num_layers) for part in initial_state(hx)), strict=True)):
        own = state[0] if isinstance(hx, Tensor) else state, weights[layer * count : (layer + 1) * count]
        data, *final = op(F.dropout(data, dropout) if layer else data, *sizes, *own, has_biases, 1, *settings)
        finals.append(final)
    return data, *map(torch.cat, zip(*finals, strict=True))


_CELLS: list[tuple[Function, Cell]] = [
    (torch.rnn_tanh, tanh),
    (torch.rnn_relu, relu),
    (torch.gru, gru),
    (torch.lstm, lstm),
]
RULES = [
    *(Rule([op], partial(_first_order, op, cell), "missing", order=1) for op, cell in _CELLS),
    *(Rule([op], partial(_layers, cell), "missing") for op, cell in _CELLS),
]
