"""The fused attention kernels. The math kernel reaches the recorder as ordinary ops."""

from typing import Any

import jax.numpy as jnp

from purepen._bridge.torch_to_jax.translations.activations import safe_softmax
from purepen._bridge.torch_to_jax.translations.table import Array, Out, translates
from purepen._core.errors import UnsupportedCritic


def _attend(
    out: Out, qkv: Any, mask: Array | None, dropout: float, diagonal: int | None, scale: float | None
) -> Array:
    """Plain attention. With a `diagonal`, query i sees the keys up to i + diagonal."""
    if dropout:
        raise UnsupportedCritic(
            "The critic uses dropout inside a fused attention kernel, whose mask JAX cannot reproduce. "
            "Call it under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )
    q = qkv[0]
    k, v = (jnp.repeat(each, q.shape[-3] // each.shape[-3], -3) for each in qkv[1:])
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores += mask
    if diagonal is not None:
        scores = jnp.where(jnp.tri(q.shape[-2], k.shape[-2], diagonal, bool), scores, -jnp.inf)
    return safe_softmax(out, scores, -1) @ v


@translates("_scaled_dot_product_flash_attention_for_cpu")
def cpu_attention(out: Out, *args: Any) -> Array:
    *qkv, dropout, causal, mask, scale = args
    return _attend(out, qkv, mask, dropout, 0 if causal else None, scale)


@translates("_scaled_dot_product_flash_attention.default")
def flash_attention(out: Out, *args: Any) -> Array:
    """Flash attention, whose causal mask ends at the last key, where the others start at the first."""
    q, k, v, dropout, causal, _, scale = args
    return _attend(out, (q, k, v), None, dropout, k.shape[-2] - q.shape[-2] if causal else None, scale)


@translates("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def biased_attention(out: Out, *args: Any) -> Array:
    q, k, v, mask, _, dropout, causal, *_, scale = args
    return _attend(out, (q, k, v), mask, dropout, 0 if causal else None, scale)
