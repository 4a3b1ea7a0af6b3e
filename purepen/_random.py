"""Random draws as a hash of (seed, stream, position).

Both backends therefore draw the same numbers from one key, a traced key works, and a chunk can make its
own share of the noise without the rest.
"""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

from purepen._arrays import Array, Arrays

WORD = 0xFFFFFFFF
ALPHA_STREAM = 0


def _mix(word: Any, wrap: Callable[[Any], Any]) -> Any:
    """A bijection of 32-bit words. The multipliers are below 2**31, so products fit torch's int64."""
    word = wrap((word ^ (word >> 16)) * 0x21F0AAAD)
    word = wrap((word ^ (word >> 15)) * 0x735A2D97)
    return word ^ (word >> 15)


def words_of(key: int) -> tuple[int, int]:
    return key & WORD, (key >> 32) & WORD


def seed_of(xp: Arrays, key: Any, like: Array) -> Array:
    """The one word that all of a call's draws come from."""
    low, high = words_of(int(key)) if isinstance(key, Integral) else xp.key_words(key, like)
    if isinstance(low, int):
        return xp.word(low ^ _mix(high, WORD.__and__), like)
    return low ^ _mix(high, xp.wrap)


def uniform(xp: Arrays, seed: Array, stream: int, rows: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Draws from [0, 1), of `shape` for each row number in `rows`. They have 24 bits, exact in float32."""
    positions = rows
    if shape:
        size = math.prod(shape)
        positions = (rows[:, None] * size + xp.count(size, rows)).reshape((-1, *shape))
    salt = _mix(xp.wrap(_mix(seed, xp.wrap) + stream + 1), xp.wrap)
    bits = _mix(_mix(xp.wrap(positions + salt), xp.wrap) ^ salt, xp.wrap)
    return xp.cast(bits >> 8, dtype) * 2.0**-24


def noise(xp: Arrays, seed: Array, stream: int, rows: Array, like: Array, *, normal: bool) -> Array:
    """Uniform or standard normal (Box-Muller) noise with the shape of `like`, in at least float32."""
    shape, dtype = tuple(like.shape[1:]), xp.wide_dtype(like)
    first = uniform(xp, seed, 2 * stream + 1, rows, shape, dtype)
    if not normal:
        return first
    second = uniform(xp, seed, 2 * stream + 2, rows, shape, dtype)
    return xp.sqrt(-2 * xp.log(1 - first)) * xp.cos(2 * math.pi * second)
