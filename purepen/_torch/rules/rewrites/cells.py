"""One step of each recurrent layer. The native cells add in place where `vmap` cannot."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.arrays import autocasts
from purepen._torch.rules.common import batched
from purepen._torch.rules.rule import Rule

# (h,), or (h, c) for an LSTM.
State = tuple[Tensor, ...]
# From the input's and the hidden state's shares of the gates, and the state, to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).tanh(),)


def relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((from_input + from_hidden).relu(),)


def gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    input_reset, input_update, input_new = from_input.chunk(3, -1)
    hidden_reset, hidden_update, hidden_new = from_hidden.chunk(3, -1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (new + (input_update + hidden_update).sigmoid() * (state[0] - new),)


def lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, forget, new, emit = (from_input + from_hidden).chunk(4, -1)
    c = forget.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * c.tanh(), c


def _lowered(x: Tensor) -> Tensor:
    if x.dtype == torch.float64 or not autocasts(x):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Under `vmap` the bias is added apart from the product, where autocast would not lower it."""
    return F.linear(x, weight, None if bias is None else _lowered(bias))


def initial_state(hx: Tensor | Sequence[Tensor]) -> State:
    """Autocast lowers an accelerator's recurrent ops whole, but only the matrix products of the CPU's."""
    state = (hx,) if isinstance(hx, Tensor) else hx
    return tuple(part if part.is_cpu else _lowered(part) for part in state)


def _step(
    cell: Cell,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    """Outside `vmap` the native cells are right, CUDA's fused ones included."""
    state = initial_state(hx)
    if not batched(input, *state, w_ih, w_hh, b_ih, b_hh) or any(
        part.shape[0] != input.shape[0] for part in state
    ):
        return NotImplemented
    state = cell(linear(input, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


RULES = [
    Rule([torch.rnn_tanh_cell], partial(_step, tanh), "vmap"),
    Rule([torch.rnn_relu_cell], partial(_step, relu), "vmap"),
    Rule([torch.gru_cell], partial(_step, gru), "vmap"),
    Rule([torch.lstm_cell], partial(_step, lstm), "vmap"),
]
