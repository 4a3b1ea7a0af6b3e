"""`MultiheadAttention` without its weights returned, in few copies.

torch picks query, key and value out of one projection by indexing. Each pick's derivative fills a tensor the
size of all three, in both backward passes. What this rule declines is entered, and the other rules apply.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._torch.rules.fast.attention import attention, fused_softmax
from purepen._torch.rules.fast.common import tracked
from purepen._torch.rules.rule import Rule


def self_attention(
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
    **rare: object,
) -> tuple[Tensor, None]:
    unusual = add_zero_attn or need_weights or is_causal or rare.get("use_separate_proj_weight")
    extras = (bias_k, bias_v, rare.get("static_k"), rare.get("static_v"))
    if unusual or in_weight is None or any(extra is not None for extra in extras):
        return NotImplemented
    if (
        not (query is key is value and tracked(query) and query.ndim == 3 and query.shape[2] == width)
        or width % heads
    ):
        return NotImplemented
    length, batch, _ = query.shape
    masks: dict[tuple[int, ...], tuple[int, ...]] = {
        (length, length): (1, 1, length, length),
        (batch * heads, length, length): (batch, heads, length, length),
    }
    paddings: dict[tuple[int, ...], tuple[int, ...]] = {(batch, length): (batch, 1, 1, length)}
    bias = None
    for mask, shapes in ((attn_mask, masks), (key_padding_mask, paddings)):
        if mask is not None:
            if mask.shape not in shapes or mask.dtype not in (torch.bool, query.dtype):
                return NotImplemented
            if mask.dtype == torch.bool:
                mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(mask, -math.inf)
            bias = mask.reshape(shapes[mask.shape]) + (0 if bias is None else bias)

    # With tokens outermost, batch and heads merge into one axis that the products take without a copy.
    rows = query.reshape(-1, width)
    projections = zip(in_weight.chunk(3), [None] * 3 if in_bias is None else in_bias.chunk(3), strict=True)
    q, k, v = (F.linear(rows, *part).view(length, batch * heads, -1).transpose(0, 1) for part in projections)
    if bias is not None and bias.shape[:2] != (1, 1):
        bias = bias.expand(batch, heads, -1, -1)
    mixed = attention(
        fused_softmax, q, k, v, None if bias is None else bias.flatten(0, 1), dropout_p if training else 0.0
    )
    return F.linear(mixed.transpose(0, 1).reshape(-1, width), out_weight, out_bias).view(
        length, batch, -1
    ), None


RULES = [Rule([F.multi_head_attention_forward], self_attention, "speed")]
