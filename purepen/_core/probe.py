"""Find out whether a critic's samples interact: spoil some of them, and watch the others' scores."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from purepen._core.arrays import Array, Arrays
from purepen._core.errors import interacting
from purepen._core.evaluate import take
from purepen._core.evaluation import Output, unsplittable
from purepen._core.trees import Packed, arrays_in

_CHEAP_SAMPLE = 1024
"""Samples of so few numbers cost no memory to speak of, however small the chunks."""

_PATTERNS: list[Callable[[int], int]] = [lambda n: n.bit_count() % 2, lambda n: n % 2, lambda n: n // 2 % 2]
"""Which samples to spoil. The first has no period for a critic's groups to fall in with; between them, the
three separate any two of eight samples, however a critic pairs them at random."""

REJECTIONS = (RuntimeError, ValueError, TypeError, AssertionError, IndexError)
_BY_BATCH_SIZE = 0.05
"""Another batch size may use other kernels, so only a relative change above this counts."""


@dataclasses.dataclass
class Probe:
    """`forward(x, arrays)` must repeat its random draws at each call. `drew` says whether it made any."""

    xp: Arrays
    forward: Callable[[list[Array], list[Array]], Output]
    drew: Callable[[], bool]
    inputs: tuple[list[Array], list[Array]]
    samples: int

    def refuse_interaction(self, needed_by: str, chunk_size: int | None) -> None:
        """The critic sees a chunk's worth of samples, as a power of two from 4 (or 8, if cheap) to 32."""
        size = sum(math.prod(array.shape) for array in self.inputs[0]) // self.samples
        fewest = 8 if size <= _CHEAP_SAMPLE else 4
        count = min(self.samples, 32, max(fewest, 2 ** (int(chunk_size or 1).bit_length() - 1)))
        if count < 2:
            return
        try:
            scores = self._scores(self._first(count), count)
        except REJECTIONS:  # the critic insists on its batch size
            if count == self.samples:
                raise
            count, scores = self.samples, self._scores(self.inputs, self.samples)
        if self._changed_by_others(scores, count) or self._changed_by_size(scores, count, chunk_size):
            raise interacting(needed_by)

    def refuse_unjoinable_output(self) -> None:
        """Unless the output on a few samples is that on two parts of them, joined. Rows are checked apart."""
        xp, count = self.xp, min(self.samples, 5)
        spans = [(0, count), (0, count // 2), (count // 2, count)] if count > 1 else []
        wholes = [self.forward(*take(xp, self.inputs, self.samples, *span)).whole for span in spans]
        found = [whole.with_means() for whole in wholes if isinstance(whole, Packed)]
        for (whole, is_mean), (first, _), (second, _) in zip(*found, strict=True):
            if not whole.shape[1:] == first.shape[1:] == second.shape[1:]:
                raise unsplittable("has another axis that changes with the batch")
            if is_mean and self._differs(whole[:1], xp.concatenate([first, second]).mean()[None]):
                raise unsplittable("is 0-d and no such mean, or is drawn at random")

    def _changed_by_others(self, before: list[Array], count: int) -> bool:
        inputs = self._first(count)
        for spoiled in self._patterns(count):
            after = self._spoiled_scores(inputs, spoiled)
            if after is None:
                continue
            kept = np.flatnonzero(~spoiled)
            pairs = [(old[kept], new[kept]) for old, new in _comparable(before, after)]
            if any(self.xp.anywhere((new != new) & (old == old)) for old, new in pairs):
                return True
            if any(self._differs(*pair) for pair in pairs) and self._repeats(before, count):
                return True
        return False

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

    def _patterns(self, count: int) -> Iterator[np.ndarray]:
        patterns = [np.array([bool(pattern(n)) for n in range(count)]) for pattern in _PATTERNS]
        yield patterns[0]
        if count < 4:
            yield ~patterns[0]
        if self.drew():
            yield from (pattern for pattern in patterns[1:] if pattern.any())

    def _spoiled_scores(
        self, inputs: tuple[list[Array], list[Array]], spoiled: np.ndarray
    ) -> list[Array] | None:
        """NaN finds the weakest dependence. A critic that rejects it, or changed labels, is spared them."""
        xp, count, model = self.xp, len(spoiled), int(spoiled.argmin())

        def spoil(array: Array, nan: bool, labels: bool) -> Array:
            rows = array.reshape((count, -1))
            if xp.is_float(array):
                other = rows * np.nan if nan else (rows + rows[model] * 2) / 4
            else:
                other = rows[model] if labels else rows
            parts = [
                (other if other.ndim == 1 else other[n]) if spoiled[n] else rows[n] for n in range(count)
            ]
            return xp.concatenate(parts).reshape(array.shape)

        for nan, labels in ((True, True), (False, True), (True, False), (False, False)):
            try:
                x, arrays = ([spoil(array, nan, labels) for array in part] for part in inputs)
                return self._scores((x, arrays), count)
            except REJECTIONS:
                continue
        return None

    def _repeats(self, before: list[Array], count: int) -> bool:
        """With randomness from outside the framework it does not, and then only a NaN is evidence."""
        again = self._scores(self._first(count), count)
        return not any(self._differs(*pair) for pair in _comparable(before, again))

    def _differs(self, old: Array, new: Array, tolerance: float | None = None) -> bool:
        scale = self.xp.amax(self.xp.where(old - old == 0, abs(old), 0))
        return self.xp.anywhere(abs(new - old) > (tolerance or self.xp.epsilon(old) ** 0.7) * scale)

    def _first(self, count: int) -> tuple[list[Array], list[Array]]:
        return take(self.xp, self.inputs, self.samples, 0, count)

    def _scores(self, inputs: tuple[list[Array], list[Array]], count: int) -> list[Array]:
        """With the rest of the output, if that is kept; less its means, which depend on all samples."""
        scores, whole = self.forward(*inputs)
        own = [a for a, is_mean in whole.with_means() if not is_mean] if whole else []
        arrays = [*arrays_in(self.xp, scores), *own]
        return [(a if self.xp.is_inexact(a) else a * 1.0).reshape((count, -1)) for a in arrays]


def _comparable(before: list[Array], after: list[Array]) -> list[tuple[Array, Array]]:
    """Scores that are padded to the longest sample change their shape, and cannot be compared."""
    return [(old, new) for old, new in zip(before, after, strict=True) if old.shape[1] == new.shape[1]]
