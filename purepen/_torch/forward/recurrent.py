"""Recurrent layers and cells.

The CPU's add in place where `vmap` cannot, and the fused ones can be neither transformed nor compiled. cuDNN
has a backward pass only in training mode, and draws its dropout from a state that cannot be repeated.
Under `vmap` a bias is added apart from its product, where autocast would not lower it, so that is done here.
"""

import warnings
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Argument
from purepen._torch.compat.private import is_tracing
from purepen._torch.forward.rearranging import host_counts
from purepen._torch.rules.common import autocast_to_lower
from purepen._torch.rules.rewrites.recurrent import stepwise
from purepen._torch.rules.rule import is_eager

State = Tensor | Sequence[Tensor]
"""`h`, or `(h, c)` for an LSTM."""


def _parts(hx: State) -> list[Tensor]:
    """Autocast lowers an accelerator's recurrent ops whole, but only the matrix products of the CPU's."""
    return [
        part if part.is_cpu else autocast_to_lower(part) for part in ([hx] if isinstance(hx, Tensor) else hx)
    ]


def cell(
    kind: str,
    input: Tensor,
    hx: State,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> State:
    state, weights = (
        [part[None] for part in _parts(hx)],
        [w_ih, w_hh, autocast_to_lower(b_ih), autocast_to_lower(b_hh)],
    )
    h, *final = stepwise(kind, input, input.shape[:1], state, weights, True, 1, False)
    return (h, final[1][0]) if kind == "lstm" else h


def _split(args: Sequence[Argument]) -> tuple[Sequence[Tensor], Sequence[Argument]]:
    """What follows a layer's input: the batch sizes if it is packed, and the rest."""
    is_packed = getattr(args[0], "dtype", None) == torch.int64
    return args[:is_packed], args[is_packed:]


def _stepwise(kind: str, x: Tensor, *args: Argument) -> tuple[Tensor, ...]:
    packing, (hx, weights, has_biases, count, _, _, *layout) = _split(args)
    sizes = host_counts(*packing) if packing else []
    return stepwise(
        kind, x, sizes, _parts(hx), list(map(autocast_to_lower, weights)), has_biases, count, *layout
    )


def layer_by_layer(op: Function, dropout: float, x: Tensor, *args: Argument) -> tuple[Tensor, ...]:
    """`op(x, *args)` with torch's dropout between the layers."""
    packing, (hx, weights, has_biases, count, *settings) = _split(args)
    each, finals = len(weights) // count, []
    time = int(not packing and settings[-1])  # the last setting of a padded batch is `batch_first`
    for layer, state in enumerate(zip(*(part.chunk(count) for part in _parts(hx)), strict=True)):
        own = state[0] if isinstance(hx, Tensor) else state, weights[layer * each : (layer + 1) * each]
        if layer:  # with time first, as torch draws its own masks
            x = F.dropout(x.transpose(0, time), dropout).transpose(0, time)
        x, *final = op(x, *packing, *own, has_biases, 1, *settings)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))


def layers(kind: str, *args: Argument, **kwargs: Argument) -> tuple[Tensor, ...]:
    """`torch.lstm` and its kin, as the modules call them."""
    is_native = is_eager() and not is_tracing()
    if kwargs or (is_native and not args[0].is_cuda):
        return NotImplemented
    packing, (hx, weights, has_biases, count, dropout, train, *layout) = _split(args[1:])
    op = getattr(torch, kind) if is_native else partial(_stepwise, kind)
    # Without dropout, training mode is the same function.
    args = args[0], *packing, hx, weights, has_biases, count, 0.0, True, *layout
    drops = train and dropout and count > 1
    if not drops and (not is_native or len({w.untyped_storage().data_ptr() for w in weights}) == 1):
        return op(*args)
    with warnings.catch_warnings():  # cuDNN packs copies of the weights itself, and no caller can help that
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        return layer_by_layer(op, dropout, *args) if drops else op(*args)
