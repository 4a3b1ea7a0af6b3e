"""Which rows make a sample: `pack` in a row, or as many as `segments` says."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from purepen._core.arrays import Array, Arrays
from purepen._core.frameworks import describe, is_array


class Segments(NamedTuple):
    """Each sample's number of rows, and each row's sample.

    Traced sizes cannot be checked, so the result is multiplied by `one`, which is NaN if they are wrong.
    """

    sizes: Array
    owners: Array
    one: Array


class Samples(NamedTuple):
    """The methods take arrays that have an entry for each row, or already one for each sample."""

    xp: Arrays
    size: int
    segments: Segments | None = None

    def summed(self, array: Array) -> Array:
        """The sum over each sample's rows."""
        if array.shape[0] == self.size:
            return array
        if self.segments is None:
            return array.reshape((self.size, -1, *array.shape[1:])).sum(1)
        return self.xp.segment_sum(array, self.segments.owners, self.size)

    def totals(self, array: Array) -> Array:
        """The sum of each sample's numbers."""
        if array.ndim > 1:
            array = array.sum(tuple(range(1, array.ndim)))
        return self.summed(array)

    def means(self, array: Array) -> Array:
        if array.shape == (self.size,):
            return array
        if self.segments is None or array.shape[0] == self.size:
            return array.reshape((self.size, -1)).mean(1)
        return self.totals(array) / (self.segments.sizes * math.prod(array.shape[1:]))

    def spread(self, numbers: Array, like: Array) -> Array:
        """A number for each sample, as an array that broadcasts to `like`."""
        if self.segments is not None and like.shape[0] != self.size:
            numbers = numbers[self.segments.owners]
        elif like.shape[0] != self.size:
            numbers = self.xp.broadcast_to(numbers.reshape((-1, 1)), (self.size, like.shape[0] // self.size))
        return self.xp.cast(numbers, like.dtype).reshape((-1,) + (1,) * (like.ndim - 1))


def rows_of(x: Sequence[Array]) -> int:
    """The data's number of rows. Only the data of `gradient_loss` can lack a batch axis."""
    return x[0].shape[0] if x[0].ndim else 1


def checked_segments(xp: Arrays, given: Array, name: str, data: Array) -> Segments:
    if isinstance(given, list | tuple) and all(isinstance(size, int | np.integer) for size in given):
        given = np.array(given, np.int64)
    if not is_array(given) or "int" not in str(given.dtype):
        raise TypeError(
            f"segments must be an integer array, each sample's number of rows; got {describe(given)}."
        )
    rows = rows_of([data])
    remedy = "For a torch_geometric batch, pass batch.ptr.diff()."
    if given.ndim != 1 or not 0 < given.shape[0] <= rows:
        raise ValueError(
            f"segments must have one axis, with a number for each sample of {name}'s {rows} rows; got "
            f"{describe(given)}. {remedy}"
        )
    known = given.tolist() if isinstance(given, np.ndarray) else xp.numbers_if_known(given)
    if known is not None and (min(known) < 1 or sum(known) != rows):
        raise ValueError(
            f"segments must be positive and add up to {name}'s {rows} rows; got a sum of {sum(known)} and a "
            f"least of {min(known)}. {remedy}"
        )
    sizes = xp.as_index(xp.convert("segments", given, xp.device_of(data)), data)
    ends = sizes.cumsum(0)
    owners = xp.searchsorted(ends[:-1], xp.as_index(xp.count(rows, data), data))
    is_valid = (ends[-1] == rows) & (sizes > 0).all()
    return Segments(sizes, owners, xp.where(is_valid, 1.0, math.nan))
