"""`MultiheadAttention` in few copies, and in linear memory even where it returns its weights.

torch picks query, key and value out of one projection by indexing. Each pick's derivative fills a tensor the
size of all three, in both backward passes. What this declines is entered, so that its attention is seen.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._core.attention import is_long
from purepen._core.options import Function
from purepen._torch.arrays import Argument
from purepen._torch.compat import private
from purepen._torch.forward.attention import attention
from purepen._torch.rules.attention.spelled_out import bias_of
from purepen._torch.rules.rule import is_eager


def multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor | None,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    *,
    training: bool,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    is_causal: bool,
    order: int,
    average_attn_weights: bool = True,
    **rare: Argument,
) -> tuple[Tensor, Tensor | None]:
    dropout_p, extras = dropout_p if training else 0.0, (bias_k, bias_v, rare["static_k"], rare["static_v"])
    if add_zero_attn or (is_causal and attn_mask is None) or any(extra is not None for extra in extras):
        return NotImplemented
    if query.is_nested or not (query.ndim == key.ndim == 3 and query.shape[2] == width) or width % heads:
        return NotImplemented
    (length, batch, _), sources = query.shape, key.shape[0]
    if not (key.shape[:2] == value.shape[:2] == (sources, batch) and length * batch * sources > 0):
        return NotImplemented
    # Returned weights need torch's own ops, unless a mask may hide a whole row, for which those give NaN.
    long, is_masked = is_long(length, sources), attn_mask is not None or key_padding_mask is not None
    shows_weights = need_weights and bool(dropout_p or not long)
    if not need_weights and (order < 2 or (is_eager() and not private.is_tracing())):
        return NotImplemented
    if (shows_weights and not is_masked) or (is_causal and not need_weights):  # torch heeds the causal hint
        return NotImplemented
    bias = None
    shapes: Argument
    for mask, shapes in (
        (attn_mask, [((length, sources), (1, 1)), ((batch * heads, length, sources), (batch, heads))]),
        (key_padding_mask, [((batch, sources), (batch, 1))]),
    ):
        if mask is not None:
            front = [axes for shape, axes in shapes if len(shape) == mask.ndim and shape == mask.shape]
            if not front or mask.dtype not in (torch.bool, query.dtype):
                return NotImplemented
            if mask.dtype == torch.bool:
                mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(mask, -math.inf)
            mask = mask.reshape(*front[0], -1, sources)
            bias = mask if bias is None else bias + mask

    separate = [rare[f"{name}_proj_weight"] for name in "qkv"]
    matrices = separate if rare["use_separate_proj_weight"] or in_weight is None else in_weight.chunk(3)
    rows = query.flatten(0, 1)
    # With tokens outermost, batch and heads merge into one axis that the products take without a copy.
    axes = (batch, heads) if long or need_weights else (batch * heads,)
    q, k, v = (
        F.linear(rows if tensor is query else tensor.flatten(0, 1), matrix, offset)
        .view(tensor.shape[0], *axes, -1)
        .movedim(0, -2)
        for tensor, matrix, offset in zip(
            (query, key, value), matrices, [None] * 3 if in_bias is None else in_bias.chunk(3), strict=True
        )
    )
    if bias is not None and len(axes) == 1:
        bias = (bias if bias.shape[:2] == (1, 1) else bias.expand(batch, heads, -1, -1)).flatten(0, 1)
    # If they can be, the weights are apart from the output, and so freed as soon as the critic drops them.
    weights = F.dropout(_weights(q, k, bias), dropout_p) if shows_weights else None
    mixed = attention(q, k, v, bias, dropout_p) if weights is None else weights @ v
    output = F.linear(mixed.movedim(-2, 0).reshape(-1, width), out_weight, out_bias).view(length, batch, -1)
    weights = _weights(q, k, bias) if need_weights and weights is None else weights
    return output, weights.mean(1) if weights is not None and average_attn_weights else weights


def _weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    logits = (q / math.sqrt(q.shape[-1])) @ k.mT
    bias, unseeing = bias_of(mask, logits, first_query=None)
    weights = (logits if bias is None else logits + bias).softmax(-1)
    return weights if unseeing is None else weights.masked_fill(unseeing, 0)


REPLACEMENTS: dict[Function, Function] = {F.multi_head_attention_forward: multi_head}
