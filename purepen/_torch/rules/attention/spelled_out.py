"""Attention as plain ops on the whole matrix. It serves short sequences, and derivatives past the second."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from purepen._torch import arrays as xp


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    scale: float,
    first_query: int | None,
    dropout: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Attention as in torch's reference kernel: in float32 at least, and a fully masked row is zero."""
    logits = (xp.widen(query) * scale) @ xp.widen(key).mT
    bias, unseeing = bias_of(mask, logits, first_query=first_query)
    weights = (logits if bias is None else logits + bias).softmax(-1)
    output = (dropout(weights) if dropout else weights) @ xp.widen(value)
    return (output if unseeing is None else output.masked_fill(unseeing, 0)).to(query.dtype)


def bias_of(
    mask: Tensor | None, logits: Tensor, *, first_query: int | None
) -> tuple[Tensor | None, Tensor | None]:
    """What to add to the logits, and the rows that see no key, whose bias is left at zero.

    For causal attention, `first_query` is the position of the logits' first row.
    """
    causal = (
        None if first_query is None else _filled(logits, logits.shape[-2:], -math.inf).triu(1 + first_query)
    )
    if mask is None:
        if first_query is None or first_query >= 0:
            return causal, None
        mask = _filled(logits, (), 0)
    bias = (
        torch.where(mask, _filled(logits, (), 0), -math.inf) if mask.dtype == torch.bool else mask.to(logits)
    )
    bias = bias if causal is None else bias + causal
    unseeing = (bias == -math.inf).all(-1, keepdim=True)
    return bias.masked_fill(unseeing, 0), unseeing


def _filled(like: Tensor, shape: tuple[int, ...], value: float) -> Tensor:
    """Unlike `new_full`, it has no axis under `vmap`."""
    return torch.full(shape, value, dtype=like.dtype, device=like.device)
