"""Attention, spelled out: none of the fused kernels has a second derivative."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument
from purepen._torch.rules.fast import smooth
from purepen._torch.rules.fast.common import autocast_operands
from purepen._torch.rules.rule import Rule
from purepen._torch.settings import autocast_off


def attention(
    softmax: Callable[[Tensor, int], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch's reference kernel: half precision is computed as float32, and a fully masked row is zero."""
    query, key, value = autocast_operands(query, key, value)
    dtype = query.dtype
    if query.is_nested or not dtype == key.dtype == value.dtype:
        return NotImplemented
    with autocast_off(query.device):
        query, key, value = map(xp.widen, (query, key, value))
        if enable_gqa:
            key, value = (
                part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value)
            )
        logits = (query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)) @ key.mT
        bias = _bias(attn_mask, is_causal, logits)
        unseeing = None if attn_mask is None or bias is None else (bias == -math.inf).all(-1, keepdim=True)
        if bias is not None:
            logits = logits + (bias if unseeing is None else bias.masked_fill(unseeing, 0))
        weights = softmax(logits, -1)
        output = (F.dropout(weights, dropout_p) if dropout_p else weights) @ value
        return (output if unseeing is None else output.masked_fill(unseeing, 0)).to(dtype)


def _bias(mask: Tensor | None, is_causal: bool, logits: Tensor) -> Tensor | None:
    like: dict[str, Argument] = {"dtype": logits.dtype, "device": logits.device}
    if mask is not None:
        mask = (
            torch.where(mask, torch.zeros((), **like), -math.inf)
            if mask.dtype == torch.bool
            else mask.to(**like)
        )
    if not is_causal:
        return mask
    causal = torch.full(logits.shape[-2:], -math.inf, **like).triu(1)
    return causal if mask is None else mask + causal


def fused_softmax(logits: Tensor, dim: int) -> Tensor:
    weights = smooth.softmax(logits, dim)
    return logits.softmax(dim) if weights is NotImplemented else weights


RULES = [
    Rule([F.scaled_dot_product_attention], functools.partial(attention, torch.softmax), "missing"),
    Rule([F.scaled_dot_product_attention], functools.partial(attention, fused_softmax), "speed"),
]
