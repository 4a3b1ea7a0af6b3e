"""Find out whether a critic's samples interact: spoil some of them, and watch the others' scores."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from purepen._core.arrays import Array, Arrays
from purepen._core.errors import interacting, shared_array
from purepen._core.evaluate import take
from purepen._core.evaluation import Output, unsplittable
from purepen._core.trees import Packed, arrays_in

_CHEAP_SAMPLE = 1024
"""Samples of so few numbers cost no memory to speak of, however small the chunks."""

REJECTIONS = (RuntimeError, ValueError, TypeError, AssertionError, IndexError)
_BY_BATCH_SIZE = 0.05
"""Another batch size may use other kernels, so only a relative change above this counts."""


@dataclasses.dataclass
class Probe:
    """`forward(x, arrays)` must repeat its random draws at each call.

    After a call, `drew` says whether it made any, and `leaked` whether the critic kept a number where that
    cannot be undone. Such a critic is never shown a NaN.
    """

    xp: Arrays
    forward: Callable[[list[Array], list[Array]], Output]
    drew: Callable[[], bool]
    inputs: tuple[list[Array], list[Array]]
    samples: int
    leaked: Callable[[], bool] = lambda: False

    def refuse_interaction(self, needed_by: str, chunk_size: int | None) -> None:
        if self.samples < 2:
            return
        count, scores = self._trial(chunk_size)
        if self._changed_by_others(scores, count) or self._changed_by_size(scores, count, chunk_size):
            self.refuse_shared_arrays(needed_by)
            raise interacting(needed_by)

    def refuse_shared_arrays(self, needed_by: str = "Splitting the batch") -> None:
        """Raise if a score depends on the other rows of the arguments, and not on the other samples."""
        if self.samples < 2 or not self.inputs[1]:
            return
        try:
            count, scores = self._trial(None)
        except REJECTIONS:  # it takes nothing but one sample
            return
        by_arrays = self._changed_by_others(scores, count, (False, True))
        if by_arrays and not self._changed_by_others(scores, count, (True, False)):
            raise shared_array(needed_by)

    def _trial(self, chunk_size: int | None) -> tuple[int, list[Array]]:
        """The critic sees a chunk's worth of samples, as a power of two from 4 (or 8, if cheap) to 32."""
        size = sum(math.prod(array.shape) for array in self.inputs[0]) // self.samples
        fewest = 8 if size <= _CHEAP_SAMPLE else 4
        count = min(self.samples, 32, max(fewest, 2 ** (int(chunk_size or 1).bit_length() - 1)))
        try:
            return count, self._scores(self._first(count), count)
        except REJECTIONS:  # the critic insists on its batch size
            if count == self.samples:
                raise
            return self.samples, self._scores(self.inputs, self.samples)

    def refuse_unjoinable_output(self) -> None:
        """Raise unless the output on a few samples is that on two parts of them, joined."""
        xp, count = self.xp, min(self.samples, 5)
        spans = [(0, count), (0, count // 2), (count // 2, count)] if count > 1 else []
        wholes = [self.forward(*take(xp, self.inputs, self.samples, *span)).whole for span in spans]
        found = [whole.with_means() for whole in wholes if isinstance(whole, Packed)]
        for (whole, is_mean), (first, _), (second, _) in zip(*found, strict=True):
            if not whole.shape[1:] == first.shape[1:] == second.shape[1:]:
                raise unsplittable("has another axis that changes with the batch")
            if is_mean and self._differs(whole[:1], xp.concatenate([first, second]).mean()[None]):
                raise unsplittable("is 0-d and no such mean, or is drawn at random")

    def _changed_by_others(
        self, before: list[Array], count: int, parts: Sequence[bool] = (True, True)
    ) -> bool:
        """`parts` says whether to spoil the data, and the other arrays."""
        inputs = self._first(count)
        patterns: Iterable[np.ndarray] = _patterns(count)
        if count > 2 and not self.drew() and self._turns_with_batch(before, count):
            patterns = [np.array([n.bit_count() % 2 == 1 for n in range(count)])]  # which has no period
        for spoiled in patterns:
            after = self._spoiled_scores(inputs, spoiled, parts)
            if after is None:
                continue
            kept = np.flatnonzero(~spoiled)
            pairs = [(old[kept], new[kept]) for old, new in _comparable(before, after)]
            if any(self.xp.anywhere((new != new) & (old == old)) for old, new in pairs):
                return True
            if any(self._differs(*pair) for pair in pairs) and self._repeats(before, count):
                return True
        return False

    def _turns_with_batch(self, before: list[Array], count: int) -> bool:
        """Whether moving each sample up by one moves the scores so, to the bit. No place is then special."""

        def turned(array: Array) -> Array:
            return self.xp.concatenate([array[len(array) // count :], array[: len(array) // count]])

        try:
            after = self._scores(self.xp.tree_map(turned, self._first(count)), count)
        except REJECTIONS:
            return False
        pairs = zip(before, after, strict=True)
        return not any(old.shape != new.shape or self.xp.anywhere(turned(old) != new) for old, new in pairs)

    def _changed_by_size(self, before: list[Array], count: int, chunk_size: int | None) -> bool:
        fewer = min(chunk_size or 1, 2, count - 1)
        if self.drew() or any(self.xp.epsilon(array) > 1e-6 for array in before):
            return False
        try:
            after = self._scores(self._first(fewer), fewer)
        except REJECTIONS:
            return False
        pairs = _comparable(before, after)
        changed = any(
            self._differs(old, self.xp.concatenate([new, old[fewer:]]), _BY_BATCH_SIZE) for old, new in pairs
        )
        return changed and self._repeats(before, count)

    def _spoiled_scores(
        self, inputs: tuple[list[Array], list[Array]], spoiled: np.ndarray, parts: Sequence[bool]
    ) -> list[Array] | None:
        """NaN finds the weakest dependence. A critic that rejects it, or changed labels, is spared them."""
        xp, count, model = self.xp, len(spoiled), int(spoiled.argmin())

        def spoil(array: Array, nan: bool, labels: bool) -> Array:
            rows = array.reshape((count, -1))
            if xp.is_float(array):
                other = rows * np.nan if nan else (rows + rows[model] * 2) / 4
            else:
                other = rows[model] if labels else rows
            mixed = [
                (other if other.ndim == 1 else other[n]) if spoiled[n] else rows[n] for n in range(count)
            ]
            return xp.concatenate(mixed).reshape(array.shape)

        for labels, nan in itertools.product((True, False), (False,) if self.leaked() else (True, False)):
            try:
                x, arrays = (
                    [spoil(array, nan, labels) if is_spoiled else array for array in part]
                    for part, is_spoiled in zip(inputs, parts, strict=True)
                )
                return self._scores((x, arrays), count)
            except REJECTIONS:
                continue
        return None

    def _repeats(self, before: list[Array], count: int) -> bool:
        """Whether the critic gives the same scores again. If it does not, only a NaN is evidence."""
        again = self._scores(self._first(count), count)
        return not any(self._differs(*pair) for pair in _comparable(before, again))

    def _differs(self, old: Array, new: Array, tolerance: float | None = None) -> bool:
        scale = self.xp.where(old - old == 0, abs(old), 0).max()
        return self.xp.anywhere(abs(new - old) > (tolerance or self.xp.epsilon(old) ** 0.7) * scale)

    def _first(self, count: int) -> tuple[list[Array], list[Array]]:
        return take(self.xp, self.inputs, self.samples, 0, count)

    def _scores(self, inputs: tuple[list[Array], list[Array]], count: int) -> list[Array]:
        """The scores, and the rest of the output if that is kept, less its means over all samples."""
        scores, whole = self.forward(*inputs)
        own = [a for a, is_mean in whole.with_means() if not is_mean] if whole else []
        arrays = [*arrays_in(self.xp, scores), *own]
        return [(a if self.xp.is_inexact(a) else a * 1.0).reshape((count, -1)) for a in arrays]


def _patterns(count: int) -> Iterator[np.ndarray]:
    """Which samples to spoil, in the fewest passes that spoil each sample while any other is watched.

    Each sample is spoiled in half of the passes, and no two in the same half (Sperner's theorem).
    """
    passes = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= count)
    halves = list(itertools.islice(itertools.combinations(range(passes), passes // 2), count))
    patterns = (np.array([number in half for half in halves]) for number in range(passes))
    return (pattern for pattern in patterns if pattern.any() and not pattern.all())


def _comparable(before: list[Array], after: list[Array]) -> list[tuple[Array, Array]]:
    """Scores that are padded to the longest sample change their shape, and cannot be compared."""
    return [(old, new) for old, new in zip(before, after, strict=True) if old.shape[1] == new.shape[1]]
