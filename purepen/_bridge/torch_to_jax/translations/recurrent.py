"""The fused recurrent kernels and packed sequences. The unfused layers arrive as ordinary ops."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from torch import Tensor

from purepen._bridge.torch_to_jax.translations.table import Array, Ints, Out, translates


def _biased(gates: Array, bias: Array | None) -> Array:
    return gates if bias is None else gates + bias


def _lstm_cell(gates: Array, cell: Array) -> tuple[Array, Array]:
    admit, keep, candidate, emit = jnp.split(gates, 4, -1)
    cell = lax.logistic(keep) * cell + lax.logistic(admit) * jnp.tanh(candidate)
    return lax.logistic(emit) * jnp.tanh(cell), cell


@translates("mkldnn_rnn_layer")
def lstm_layer(out: Out, x: Array, w_input: Array, w_hidden: Array, *rest: Any) -> tuple[Array, Array, Array]:
    """One direction of one layer. Its input has time first, whatever `batch_first` says."""
    b_input, b_hidden, hidden, cell, reverse, _, _, _, _, has_biases, *_ = rest

    def step(state: tuple[Array, Array], gates: Array) -> tuple[tuple[Array, Array], Array]:
        state = _lstm_cell(gates + state[0] @ w_hidden.T, state[1])
        return state, state[0]

    gates = x @ w_input.T + (b_input + b_hidden if has_biases else 0)
    (hidden, cell), outputs = lax.scan(step, (hidden, cell), gates, reverse=reverse)
    return outputs, hidden, cell


@translates("_thnn_fused_lstm_cell")
def lstm_cell(
    out: Out, from_input: Array, from_hidden: Array, cell: Array, *biases: Any
) -> tuple[Array, Array]:
    return _lstm_cell(_biased(from_input, biases[0]) + _biased(from_hidden, biases[1]), cell)


@translates("_thnn_fused_gru_cell")
def gru_cell(out: Out, from_input: Array, from_hidden: Array, hidden: Array, *biases: Any) -> Array:
    reset_x, keep_x, new_x = jnp.split(_biased(from_input, biases[0]), 3, -1)
    reset_h, keep_h, new_h = jnp.split(_biased(from_hidden, biases[1]), 3, -1)
    new = jnp.tanh(new_x + lax.logistic(reset_x + reset_h) * new_h)
    return new + lax.logistic(keep_x + keep_h) * (hidden - new)


def _static_lengths(x: Tensor, lengths: Tensor, batch_first: bool) -> list[Any]:
    return [x, lengths.tolist(), batch_first]


@translates("_pack_padded_sequence", prepare=_static_lengths)
def pack(out: Out, x: Array, lengths: Ints, batch_first: bool) -> Array:
    times, rows = np.nonzero(np.arange(max(lengths))[:, None] < np.array(lengths))
    return x[rows, times] if batch_first else x[times, rows]
