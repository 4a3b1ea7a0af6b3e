"""Padding. Negative amounts crop, and circular padding reaches the recorder as copies."""

from typing import Literal

import jax.numpy as jnp
from jax import lax

from purepen._bridge.torch_to_jax.translations.table import Array, Ints, Out, translates


def _pairs(amounts: Ints, rank: int) -> list[tuple[int, int]]:
    """ATen lists the last axis first."""
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    return [(0, 0)] * (rank - len(pairs)) + pairs


@translates("constant_pad_nd")
def constant_pad(out: Out, x: Array, amounts: Ints, value: float) -> Array:
    return lax.pad(x, out.cast(value), [(low, high, 0) for low, high in _pairs(amounts, x.ndim)])


def _pad(out: Out, x: Array, amounts: Ints, mode: Literal["reflect", "edge"]) -> Array:
    pairs = _pairs(amounts, x.ndim)
    padded = jnp.pad(x, [(max(low, 0), max(high, 0)) for low, high in pairs], mode)
    return lax.pad(padded, out.cast(0), [(min(low, 0), min(high, 0), 0) for low, high in pairs])


@translates("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(out: Out, x: Array, amounts: Ints) -> Array:
    return _pad(out, x, amounts, "reflect")


@translates("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(out: Out, x: Array, amounts: Ints) -> Array:
    return _pad(out, x, amounts, "edge")
