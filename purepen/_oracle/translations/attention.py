"""The fused attention kernels. The math kernel reaches the recorder as ordinary ops."""

import jax.numpy as jnp

from purepen._oracle.translations.activations import safe_softmax
from purepen._oracle.translations.table import Array, Out, translates


@translates("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    out: Out,
    q: Array,
    k: Array,
    v: Array,
    dropout: float,
    causal: bool,
    mask: Array | None,
    scale: float | None,
) -> Array:
    k, v = (jnp.repeat(each, q.shape[-3] // each.shape[-3], -3) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores += mask
    if causal:
        scores = jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, -jnp.inf)
    return safe_softmax(out, scores, -1) @ v
