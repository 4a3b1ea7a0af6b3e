"""The rule for the nodes of torch's fused attention kernels, none of which has a second derivative."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from purepen._core.errors import UnsupportedCritic
from purepen._torch.arrays import Argument
from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.rules.attention import fused
from purepen._torch.rules.attention.blocks import Blocks
from purepen._torch.rules.attention.long import Attention, PurepenAttention, saved_lse
from purepen._torch.rules.attention.traced import Traced
from purepen._torch.rules.common import batched
from purepen._torch.rules.rule import Gradients, Rule


class Kernel(NamedTuple):
    """What differs between the kernels' nodes.

    Attributes:
        mask: The name under which the node saves its additive mask, if it takes one.
        ends_aligned: Whether `is_causal` lets the last query see the last key, and not the first the first.
        has_tokens_first: Whether its operands are (batch, tokens, heads, width).
    """

    mask: str | None
    ends_aligned: bool = False
    has_tokens_first: bool = False


_ON_CPU, _CUDNN = "ScaledDotProductFlashAttentionForCpuBackward0", "ScaledDotProductCudnnAttentionBackward0"
KERNELS = {
    _ON_CPU: Kernel("attn_mask"),
    "ScaledDotProductFlashAttentionBackward0": Kernel(None, ends_aligned=True),
    "ScaledDotProductEfficientAttentionBackward0": Kernel("attn_bias"),
    _CUDNN: Kernel("attn_bias"),
    "ScaledDotProductFusedAttentionOverrideableBackward0": Kernel("attn_bias"),
    "EfficientAttentionBackward0": Kernel("bias", has_tokens_first=True),  # of `causal_lower_right`
}
_NO_MASK, _UPPER_LEFT, _LOWER_RIGHT = range(3)


def drops_out(node: Node) -> bool:
    """Whether a node of one of the `KERNELS` has dropout."""
    return node._saved_dropout_p > 0


def _attention(kernel: Kernel, node: Node, given: Gradients, results: Gradients) -> Gradients | None:
    g, q, k, v = given[0], node._saved_query, node._saved_key, node._saved_value
    mask = None if kernel.mask is None else getattr(node, f"_saved_{kernel.mask}")
    assert g is not None
    _refuse_unless_repeatable(node, kernel, q)
    if node.name() == _CUDNN:
        _keep_layout(node, g, node._saved_output)
    learns_mask = len(results) > 3 and mask is not None and mask.requires_grad

    def heads_first(tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2) if kernel.has_tokens_first else tensor

    likes: list[Argument] = [q, k, v, *[mask] * learns_mask]
    q, k, v = map(heads_first, (q, k, v))
    is_causal, reach = _causality(node, kernel, q.shape[-2], k.shape[-2])
    is_right = mask is None or not _may_have_lost_rows(node, mask, is_causal=is_causal)
    scale = q.shape[-1] ** -0.5 if node._saved_scale is None else node._saved_scale
    blocks, by_group = Blocks(scale, is_causal, 0.0, reach), functools.partial(_by_group, k.shape[1])

    is_known, saved = is_right and not private.in_transform(), list[Argument]()
    if is_known and not learns_mask and fused.variant_for(blocks, q, v, by_group(mask)):
        lse = saved_lse(node, q.shape[-2]).unflatten(1, (k.shape[1], -1))
        saved = [by_group(heads_first(node._saved_output.detach())), lse]

    def gradients(results: Gradients, given: Gradients) -> Gradients | None:
        if given[0] is None:
            return None
        attention = (Traced if private.is_tracing() else Attention)(blocks, None, learns_mask=learns_mask)
        if is_known:
            known = [
                torch.zeros_like(t) if r is None else r.detach() for t, r in zip(likes, results, strict=False)
            ]
            attention.known = list(map(by_group, [*map(heads_first, known[:3]), *known[3:]]))
            attention.saved = saved
        operands = map(by_group, (q, k, v, mask, heads_first(given[0])))
        found = [t.flatten(1, 2) for t in private.apply(PurepenAttention, attention, 1, *operands)]
        found[:3] = map(heads_first, found[:3])
        return tuple(None if r is None else found[n].reshape(r.shape) for n, r in enumerate(results))

    if not is_right and _is_first_visit(node, "rows"):
        node.register_hook(gradients)
    return gradients(results, given)


def _may_have_lost_rows(node: Node, mask: Tensor, *, is_causal: bool) -> bool:
    """Whether a finite mask hides a whole row, so that the kernel's own gradient is wrong in every pass.

    The log of the row's sum is then rounded away beside the mask. Only a CPU can be asked without waiting.
    Elsewhere, a mask is suspect if it differs between the rows, or is joined to a causal one.
    """
    if node.name() != _ON_CPU:
        return is_causal or (mask.ndim > 1 and mask.shape[-2] > 1 and mask.stride(-2) != 0)
    if private.is_tracing() or batched(sums := node._saved_logsumexp):
        return False
    return bool((sums < -1e3).any())


def _is_first_visit(node: Node, purpose: str) -> bool:
    return node.metadata.setdefault(f"purepen.{purpose}", mark := object()) is mark


def _by_group(groups: int, tensor: Tensor | None) -> Tensor | None:
    """The tensor with its heads as (group, head in the group), so that shared keys broadcast."""
    if tensor is None:
        return None
    tensor = tensor[(None,) * (4 - tensor.ndim)]
    return tensor.unflatten(1, (groups if tensor.shape[1] > 1 else 1, -1))


def _causality(node: Node, kernel: Kernel, queries: int, keys: int) -> tuple[bool, int]:
    """Whether the attention is causal, and how far past its own position each query then sees."""
    if kernel.has_tokens_first:
        variant = node._saved_custom_mask_type
    else:
        variant = (
            (_LOWER_RIGHT if kernel.ends_aligned else _UPPER_LEFT) if node._saved_is_causal else _NO_MASK
        )
    return variant != _NO_MASK, keys - queries if variant == _LOWER_RIGHT else 0


def _refuse_unless_repeatable(node: Node, kernel: Kernel, q: Tensor) -> None:
    if drops_out(node):
        raise UnsupportedCritic(
            "A fused attention kernel ran with dropout, whose mask cannot be had again for a second "
            "derivative. Run the forward pass under torch.nn.attention.sdpa_kernel(SDPBackend.MATH), or "
            "without attention dropout; or let purepen.penalty or gradient_loss run it, in linear memory."
        )
    if q.is_nested or q.ndim != 4 or (kernel.has_tokens_first and node._saved_cu_seqlens_q is not None):
        raise _unknown("on packed sequences")


def _unknown(form: str) -> UnsupportedCritic:
    return UnsupportedCritic(
        f"A fused attention kernel ran {form}, for which purepen has no second derivative. Call "
        "scaled_dot_product_attention on padded tensors, under sdpa_kernel(SDPBackend.MATH)."
    )


def _keep_layout(node: Node, g: Tensor, output: Tensor) -> None:
    """Give every later cotangent of a cuDNN node the layout of this one, as an ordinary step has it.

    torch caches cuDNN's plan without the cotangent's strides, and the plan silently misreads any others. A
    cotangent whose last axis is not dense is first given the output's layout.
    """
    if private.in_transform() or not _is_first_visit(node, "layout"):
        return
    strides = (g if g.stride(-1) == 1 else output).stride()
    is_broadcast = any(size > 1 and not step for size, step in zip(g.shape, strides, strict=True))

    def laid_out(given: Gradients) -> Gradients | None:
        later, *others = given
        if later is None or later.stride() == strides:
            return None
        if is_broadcast:
            raise _unknown("by cuDNN, and its output was summed over an axis at once")
        return later.new_empty_strided(later.shape, strides).copy_(later), *others

    node.register_prehook(laid_out)


def _raw(node: Node, given: Gradients, results: Gradients) -> Gradients:
    raise _unknown("on packed sequences or with a window")


RULES = {name: Rule(functools.partial(_attention, kernel), "missing") for name, kernel in KERNELS.items()}
RULES |= dict.fromkeys(("FlashAttentionBackward0", "CudnnAttentionBackward0"), Rule(_raw, "missing"))
