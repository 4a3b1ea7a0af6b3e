"""Random draws as a hash of (seed, stream, position).

Both backends therefore draw the same numbers from one key, a traced key works, and a chunk can make its
own share of the noise without the rest.
"""

import math
import random
from collections.abc import Callable
from numbers import Integral

import numpy as np

from purepen._core.arrays import Array, Arrays, DType

WORD = 0xFFFFFFFF
ALPHA_STREAM = 0


class HostPosition:
    """Where Python's and NumPy's global generators are now."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state(legacy=False)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def is_current(self) -> bool:
        theirs, ours = np.random.get_state(legacy=False)["state"], self._numpy["state"]
        return self._python == random.getstate() and all(np.array_equal(theirs[n], ours[n]) for n in ours)


def _mix(word: Array, wrap: Callable[[Array], Array]) -> Array:
    """A bijection of 32-bit words. The multipliers are below 2**31, so products fit torch's int64."""
    word = wrap((word ^ (word >> 16)) * 0x21F0AAAD)
    word = wrap((word ^ (word >> 15)) * 0x735A2D97)
    return word ^ (word >> 15)


def masked(words: Array) -> Array:
    """Modulo 2**32, for integers that are wider."""
    return words & WORD


def words_of(key: int) -> tuple[int, int]:
    return key & WORD, (key >> 32) & WORD


def seed_of(xp: Arrays, key: Array, like: Array) -> Array:
    """The one word that all of a call's draws come from."""
    low, high = words_of(int(key)) if isinstance(key, Integral) else xp.key_words(key, like)
    if isinstance(low, int):
        return xp.word(low ^ _mix(high, masked), like)
    return low ^ _mix(high, xp.wrap)


def _bits(seed: Array, stream: int, positions: Array, wrap: Callable[[Array], Array]) -> Array:
    """24 for each position, so that a draw is exact in float32."""
    salt = _mix(wrap(_mix(seed, wrap) + stream + 1), wrap)
    return _mix(_mix(wrap(positions + salt), wrap) ^ salt, wrap) >> 8


def uniform(xp: Arrays, seed: Array, stream: int, rows: Array, shape: tuple[int, ...], dtype: DType) -> Array:
    """Draws from [0, 1), of `shape` for each row number in `rows`."""
    positions = rows
    if shape:
        size = math.prod(shape)
        positions = (rows[:, None] * size + xp.count(size, rows)).reshape((-1, *shape))
    return xp.cast(_bits(seed, stream, positions, xp.wrap), dtype) * 2.0**-24


def alpha(xp: Arrays, seed: Array, samples: int, like: Array) -> Array:
    """One uniform draw a sample. The hash is 25 ops, which for so few numbers the host does sooner."""
    if isinstance(seed, int):
        positions = np.arange(samples, dtype=np.int64)
        drawn = xp.from_host(lambda: _bits(seed, ALPHA_STREAM, positions, masked) * 2.0**-24, like)
        if drawn is not None:
            return drawn
    return uniform(xp, seed, ALPHA_STREAM, xp.count(samples, like), (), xp.wide_dtype(like))


def noise(xp: Arrays, seed: Array, stream: int, rows: Array, like: Array, *, normal: bool) -> Array:
    """Uniform or standard normal (Box-Muller) noise with the shape of `like`, in at least float32."""
    shape, dtype = tuple(like.shape[1:]), xp.wide_dtype(like)
    first = uniform(xp, seed, 2 * stream + 1, rows, shape, dtype)
    if not normal:
        return first
    second = uniform(xp, seed, 2 * stream + 2, rows, shape, dtype)
    return xp.sqrt(-2 * xp.log(1 - first)) * xp.cos(2 * math.pi * second)
