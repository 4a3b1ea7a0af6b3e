"""Recurrent layers, one step at a time. cuDNN's have no second derivative.

oneDNN's LSTM and CUDA's fused cells need no rule: torch spells them out itself in a pass that records.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._core.errors import UnsupportedCritic
from purepen._torch.arrays import autocasts
from purepen._torch.compat.private import Node
from purepen._torch.rules.node import Gradients, Rule, rewritten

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


def lowered(x: Tensor) -> Tensor:
    """`x` as autocast gives it to a matrix product."""
    if x.dtype == torch.float64 or not autocasts(x):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Under `vmap` the bias is added apart from the product, where autocast would not lower it."""
    return F.linear(x, weight, None if bias is None else lowered(bias))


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


class Stack(NamedTuple):
    """Layers of one `cell`. The other fields are the arguments that follow the weights in `torch.lstm`."""

    cell: Cell
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool = False

    def __call__(self, x: Tensor, sizes: Sequence[int], state: State, params: Sequence[Tensor]) -> State:
        """The output, then the parts of the final state. `x` is packed if it has batch `sizes`."""
        if sizes:
            return self._of_rows(x, list(sizes), state, params)
        x = x.transpose(0, 1) if self.batch_first else x
        rows, *final = self._of_rows(x.flatten(0, 1), [x.shape[1]] * x.shape[0], state, params)
        output = rows.unflatten(0, x.shape[:2])
        return output.transpose(0, 1) if self.batch_first else output, *final

    def _of_rows(self, rows: Tensor, sizes: list[int], state: State, params: Sequence[Tensor]) -> State:
        directions = (False, True) if self.bidirectional else (False,)
        count = len(params) // (self.num_layers * len(directions))
        starts = range(0, len(params), count)
        weights = (_Weights.from_flat(params[at : at + count], self.has_biases) for at in starts)
        initial = zip(*(part.unbind() for part in state), strict=True)
        final = []
        for layer in range(self.num_layers):
            if layer and self.train and self.dropout:
                rows = F.dropout(rows, self.dropout)
            runs = [_scan(self.cell, next(weights), rows, sizes, next(initial), back) for back in directions]
            rows = torch.cat([output for output, _ in runs], -1)
            final += [state for _, state in runs]
        return rows, *(torch.stack(parts) for parts in zip(*final, strict=True))


def _fused(node: Node, given: Gradients, results: Gradients) -> Gradients:
    """One node is the whole stack. Its results are for the input, each weight, and the two states."""
    layers, cell = node._saved_num_layers, (relu, tanh, lstm, gru)[node._saved_mode]
    if node._saved_train and node._saved_dropout and layers > 1:
        raise UnsupportedCritic(
            "cuDNN does not tell which entries it dropped between recurrent layers, so they have no second "
            "derivative. Call the module inside torch.backends.cudnn.flags(enabled=False), or stack single "
            "layers with nn.Dropout between them."
        )
    has_biases = node._saved_weight_stride0 >= len(("w_ih", "w_hh", "b_ih", "b_hh"))
    stack = Stack(cell, has_biases, layers, 0.0, True, node._saved_bidirectional, node._saved_batch_first)
    state = (node._saved_hx, node._saved_cx) if cell is lstm else (node._saved_hx,)

    def outputs(x: Tensor, *rest: Tensor) -> State:
        return stack(x, node._saved_batch_sizes, rest[-len(state) :], rest[: -len(state)])

    return rewritten(
        outputs, [node._saved_input, *node._saved_weight, *state], given[: 1 + len(state)], results
    )


RULES = dict.fromkeys(["CudnnRnnBackward0", "MiopenRnnBackward0"], Rule(_fused, "missing"))
