"""`scaled_dot_product_attention`, where torch's own will not do: on the whole matrix, or in parts."""

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._core.attention import is_long
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument
from purepen._torch.compat import private
from purepen._torch.rules.attention import fused, long, spelled_out
from purepen._torch.rules.attention.blocks import Blocks
from purepen._torch.rules.attention.traced import Traced
from purepen._torch.rules.common import autocast_to_lower
from purepen._torch.rules.rule import is_eager
from purepen._torch.settings import autocast_off


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    fast: bool = True,
) -> Tensor:
    """Attention in blocks, or if not `fast` in plain ops, which have forward mode and every derivative."""
    query, key, value, attn_mask = map(autocast_to_lower, (query, key, value, attn_mask))
    if query.is_nested or not query.dtype == key.dtype == value.dtype:
        return NotImplemented
    if enable_gqa:
        key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
    blocks = Blocks(1 / math.sqrt(query.shape[-1]) if scale is None else scale, is_causal, dropout_p)
    operands = _aligned(blocks, query, key, value, attn_mask)
    # Neither `vmap` nor a CUDA graph lets draws be repeated.
    repeats = not dropout_p or not (private.in_transform() or xp.is_capturing(query.device))
    if operands and fast and repeats and not private.in_forward_mode():
        return long.attention(Traced if private.is_tracing() else long.Attention, blocks, *operands)
    dropout = blocks.dropped if operands and not query.is_cpu else functools.partial(F.dropout, p=dropout_p)
    with autocast_off(query.device):
        return spelled_out.attention(
            *(query, key, value, attn_mask),
            scale=blocks.scale,
            first_query=0 if is_causal else None,
            dropout=dropout if dropout_p else None,
        )


def _aligned(
    blocks: Blocks, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> list[Argument]:
    """The operands as `Blocks` takes them, or none if they do not fit or the whole matrix is faster."""
    can_fuse = mask is None or (mask.dtype == torch.bool and mask.ndim > 1)
    has_kernels = can_fuse and fused.variant_for(blocks, query, value, mask)
    if not (has_kernels or is_long(query.shape[-2], key.shape[-2])) or key.shape[-2] != value.shape[-2]:
        return []
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    fits = mask is None or _broadcasts(mask.shape, (*batch, query.shape[-2], key.shape[-2]))
    if 0 in batch or not (fits and _broadcasts(value.shape[:-2], batch)):
        return []
    rest = [t if t is None else t[(None,) * (len(batch) + 2 - t.ndim)] for t in (key, value, mask)]
    return [query.expand(*batch, -1, -1), *rest]


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(m in (1, n) for m, n in zip(shape[::-1], to[::-1], strict=False))


def is_needed(
    order: int, query: Tensor, key: Tensor, value: Tensor, *args: Argument, **kwargs: Argument
) -> bool:
    """Whether torch's own op will not do for a pass that is differentiated `order` times.

    Its reference kernel keeps the whole matrix, a fused kernel's dropout cannot be had again for a second
    derivative, and `vmap` and forward mode have no fused kernels.
    """
    if query.is_nested:
        return False
    if not is_eager() or (order > 1 and (private.is_tracing() or xp.given(args, kwargs, 1, "dropout_p"))):
        return True
    long = is_long(query.shape[-2], key.shape[-2])
    operands = map(autocast_to_lower, (query, key, value))
    return long and not private.has_fused_attention(*operands, *args, **kwargs)
