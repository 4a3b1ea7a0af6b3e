"""Recurrent layers and their cells, one step at a time.

cuDNN's layers have no second derivative, the CPU's add in place where ``vmap`` cannot, and none can read
a packed sequence's batch sizes under ``torch.func``.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .common import Table, autocasting, batched, transformed
from .packing import host_counts

# (h,), or (h, c) for an LSTM.
State = tuple[Tensor, ...]
# From the input's and the hidden state's shares of the gates, and the state, to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def _tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def _relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_reset, input_update, input_new = from_input.chunk(3, -1)
    hidden_reset, hidden_update, hidden_new = from_hidden.chunk(3, -1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (new + (input_update + hidden_update).sigmoid() * (state[0] - new),)


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, forget, new, emit = (from_input + from_hidden).chunk(4, -1)
    c = forget.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * c.tanh(), c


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


def _initial_state(hx: Tensor | Sequence[Tensor]) -> State:
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    if state[0].is_cpu or not autocasting(state[0]):
        return state
    # Autocast lowers an accelerator's recurrent ops whole, but only the matrix products of the CPU's.
    dtype = torch.get_autocast_dtype(state[0].device.type)
    return tuple(part if part.dtype == torch.float64 else part.to(dtype) for part in state)


def _scan(
    cell: Cell, weights: _Weights, data: Tensor, sizes: list[int], state: State, reverse: bool
) -> tuple[Tensor, State]:
    """Run one direction of one layer over packed rows, of which step ``t`` has ``sizes[t]``."""
    steps = F.linear(data, weights.w_ih, weights.b_ih).split(sizes)
    outputs = []
    for step in steps[::-1] if reverse else steps:
        size = len(step)
        everyone = size == len(state[0])
        active = state if everyone else tuple(part[:size] for part in state)
        active = cell(step, F.linear(active[0], weights.w_hh, weights.b_hh), active)
        if weights.projection is not None:
            active = (F.linear(active[0], weights.projection), active[1])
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
    initial = zip(*(part.unbind() for part in _initial_state(hx)), strict=True)
    final = []
    for layer in range(num_layers):
        if layer and train and dropout:
            data = F.dropout(data, dropout)
        runs = [_scan(cell, next(weights), data, sizes, next(initial), reverse) for reverse in directions]
        data = torch.cat([output for output, _ in runs], -1)
        final += [state for _, state in runs]
    return data, *(torch.stack(parts) for parts in zip(*final, strict=True))


def _native_is_right(input: Tensor, hx: Tensor | Sequence[Tensor], *others: Tensor) -> bool:
    state = (hx,) if isinstance(hx, Tensor) else hx
    return input.is_cpu and not transformed(input, *state, *others)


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
    if input.ndim != 3 or input.numel() == 0 or _native_is_right(input, hx, *params):
        return NotImplemented
    input = input.transpose(0, 1) if batch_first else input
    length, size, _ = input.shape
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
    sizes = None if _native_is_right(data, hx, batch_sizes, *params) else host_counts(batch_sizes)
    if sizes is None:
        return NotImplemented
    return _stack(cell, data, sizes, hx, params, has_biases, num_layers, dropout, train, bidirectional)


def _layers(cell: Cell, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Choose between the op's two overloads, which differ in whether batch sizes come second."""
    packed = "batch_sizes" in kwargs or (len(args) > 1 and getattr(args[1], "dtype", None) == torch.int64)
    return (_packed_layers if packed else _padded_layers)(cell, *args, **kwargs)


def _step(
    cell: Cell,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    """Outside ``vmap`` the native cells are right, CUDA's fused ones included."""
    state = _initial_state(hx)
    if not batched(input, *state, w_ih, w_hh, b_ih, b_hh) or any(len(part) != len(input) for part in state):
        return NotImplemented
    state = cell(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


REWRITES: Table = {
    torch.rnn_tanh: partial(_layers, _tanh),
    torch.rnn_relu: partial(_layers, _relu),
    torch.gru: partial(_layers, _gru),
    torch.lstm: partial(_layers, _lstm),
    torch.rnn_tanh_cell: partial(_step, _tanh),
    torch.rnn_relu_cell: partial(_step, _relu),
    torch.gru_cell: partial(_step, _gru),
    torch.lstm_cell: partial(_step, _lstm),
}
