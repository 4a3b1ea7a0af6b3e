"""`MultiheadAttention`: torch's own code, but for its projection and its weights."""

import math

from torch import Tensor
from torch.nn import functional as F

from purepen._core.attention import is_long
from purepen._torch.arrays import Argument
from purepen._torch.compat import private
from purepen._torch.rules.attention.spelled_out import bias_of


def multi_head(
    *args: Argument,
    need_weights: bool,
    is_causal: bool,
    average_attn_weights: bool = True,
    **kwargs: Argument,
) -> tuple[Tensor, Tensor | None]:
    """`F.multi_head_attention_forward`. A query that sees no key gets weights of zero, and not NaN.

    Long attention takes linear memory once the critic has dropped the weights, unless they have dropout.
    """
    found: list[Tensor] = []

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float, _: bool) -> Tensor:
        logits = (q / math.sqrt(q.shape[-1])) @ k.mT
        bias, unseeing = bias_of(mask, logits, first_query=None)
        weights = (logits if bias is None else logits + bias).softmax(-1)
        found.append(F.dropout(weights if unseeing is None else weights.masked_fill(unseeing, 0), dropout_p))
        is_apart = is_long(q.shape[-2], k.shape[-2]) and not dropout_p
        return F.scaled_dot_product_attention(q, k, v, mask) if is_apart else found[0] @ v

    ours = {private.IN_PROJECTION: _projected} | (
        {"scaled_dot_product_attention": attend} if need_weights else {}
    )
    # With weights torch ignores the causal hint, but still insists on its mask.
    is_causal = is_causal and not (need_weights and kwargs["attn_mask"] is not None)
    body = private.without_dispatch(F.multi_head_attention_forward, **ours)
    output, _ = body(*args, need_weights=False, is_causal=is_causal, **kwargs)
    if not need_weights:
        return output, None
    weights = found[0].mean(1) if average_attn_weights else found[0]
    return output, weights if output.ndim == 3 else weights.squeeze(0)


def _projected(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
    """torch picks the three out of one product, and each pick's derivative fills a tensor the size of all."""
    return list(map(F.linear, (q, k, v), weight.chunk(3), [None] * 3 if bias is None else bias.chunk(3)))
