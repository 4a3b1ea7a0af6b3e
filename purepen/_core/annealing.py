"""A number of a `Kind` that changes between calls becomes an input of compiled code, and not new code."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping

from purepen._core.arrays import Array
from purepen._core.evaluate import Chunk
from purepen._core.kinds import Kind
from purepen._core.objectives import Objective

_NUMBERS = "target", "eps", "power", "noise"


class Annealing:
    """Notes which numbers have changed, over the calls of one critic with objectives of one form."""

    def __init__(self) -> None:
        self._first: Kind | None = None
        self._changed: set[str] = set()

    def numbers(self, kind: Kind | None, as_array: Callable[[float], Array]) -> dict[str, float | Array]:
        """The numbers of `kind`, by name. Each that has ever changed is a 0-d array."""
        first = self._first = self._first or kind
        found = {name: number for name in _NUMBERS if (number := getattr(kind, name, None)) is not None}
        if kind is not first:
            self._changed |= {name for name, number in found.items() if number != getattr(first, name)}
        return found | {name: as_array(float(found[name])) for name in sorted(self._changed & found.keys())}


def form_of(objective: Objective) -> Objective:
    """A key that is equal for objectives which differ only in the user's functions and the kind's numbers."""
    return _without_numbers(objective.with_functions(lambda function: id))


@functools.lru_cache(64)
def _without_numbers(objective: Objective) -> Objective:
    return with_numbers(objective, dict.fromkeys(_NUMBERS, 1))


def with_numbers(objective: Objective, numbers: Mapping[str, float | Array]) -> Objective:
    """The objective with these in its kind. They may be arrays, which `Kind` itself would refuse."""
    if kind := copy.copy(objective.kind):
        vars(kind).update(numbers)
    if isinstance(objective, Chunk):
        objective = dataclasses.replace(objective, whole=with_numbers(objective.whole, numbers))
    return dataclasses.replace(objective, kind=kind)
