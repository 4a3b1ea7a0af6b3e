"""Evaluate a job whole, or a piece of its batch at a time.

A piece's readings are written into the whole batch's, which are constants, and the whole objective is
differentiated. By the chain rule the pieces' gradients add up to the batch's. Where samples are not
coupled the other rows' values do not matter, so they may start as zeros and one sweep is enough.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from purepen._arrays import Array, Arrays
from purepen._objective import reduce
from purepen._plan import Plan, Shared, Site, Visit
from purepen._readings import Critic, Reading, read


class Piece(NamedTuple):
    """`first` numbers the piece's first sample, and is None when the piece stands alone.

    A site is None once its batch, shorter than another's, is used up.
    """

    sites: Sequence[Site | None]
    shared: Shared
    first: Array | None = None
    known: list[Reading] | None = None
    last: bool = True


class Outcome(NamedTuple):
    value: Array
    extra: Any
    known: list[Reading] | None = None


def evaluate(xp: Arrays, critics: Sequence[Critic], plan: Plan, piece: Piece) -> Outcome:
    readings = []
    for index, (critic, visit, site) in enumerate(zip(critics, plan.visits, piece.sites, strict=True)):
        known = piece.known[index] if piece.known else None
        if site is None:
            assert known is not None
            readings.append(known)
            continue
        reading = read(xp, critic, plan, visit, site, piece.shared)
        if piece.first is not None:
            reading = _placed(xp, reading, known, piece.first, site.x[0].shape[0] // plan.pack, visit)
        readings.append(reading)
    value, extra = reduce(xp, plan, readings, piece.shared)
    return Outcome(value, extra, None if piece.first is None else xp.tree_map(xp.constant, readings))


def _placed(
    xp: Arrays, part: Reading, known: Reading | None, first: Array, samples: int, visit: Visit
) -> Any:
    def put(array: Array, whole: Array | None = None) -> Array:
        rows_each = array.shape[0] // samples
        return xp.put_rows(whole, array, first * rows_each, visit.samples * rows_each)

    return xp.tree_map(put, part) if known is None else xp.tree_map(put, part, known)


def take(xp: Arrays, site: Site, samples: int, start: int, stop: int) -> Site:
    """Samples `start` to `stop` of a site that holds `samples`."""

    def rows(array: Array) -> Array:
        rows_each = array.shape[0] // samples
        return array[start * rows_each : stop * rows_each]

    return xp.tree_map(rows, site)


def by_sample(array: Array, samples: int) -> Array:
    """Give each sample a batch axis of its own, for `vmap`."""
    return array.reshape((samples, array.shape[0] // samples, *array.shape[1:]))


def rejoined(array: Array) -> Array:
    """The inverse of `by_sample`."""
    return array.reshape((array.shape[0] * array.shape[1], *array.shape[2:]))
