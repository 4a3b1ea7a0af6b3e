"""The Python side of some modules: their attributes, and the lists, dicts and sets among those.

This runs at every call and mostly finds nothing changed, so it loops in C, over all the modules at once.
"""

import collections
from collections.abc import Sequence
from itertools import chain, compress, filterfalse
from operator import is_, methodcaller

from torch import Tensor, nn

from purepen._torch.restore.state import Box, Edit, edits_since

BOXES = frozenset((list, dict, set, collections.OrderedDict, collections.defaultdict))
_DICTS = BOXES - {list, set}
_copy = methodcaller("copy")


class Boxes:
    """A copy of each, one level deep."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._attributes = list(map(vars, modules))
        values = list(chain.from_iterable(map(dict.values, self._attributes)))
        boxes = [value for value in values if type(value) in BOXES]
        self._empty, self._full = list(filterfalse(None, boxes)), list(filter(None, boxes))
        self._dicts = [box for box in self._full if type(box) in _DICTS]
        self._copies = list(map(_copy, self._attributes + self._full))
        self._contents = values + self._inner_contents()

    def edits(self) -> list[Edit]:
        """What has changed since the copy."""
        contents = [*chain.from_iterable(map(dict.values, self._attributes)), *self._inner_contents()]
        found: list[Edit] = []
        if len(contents) != len(self._contents) or not all(map(is_, contents, self._contents)):
            for box, old in zip(self._attributes + self._full, self._copies, strict=True):
                found += () if _is_same(box, old) else edits_since(box, old)
        for box in filter(None, self._empty):
            found += edits_since(box, {} if type(box) in _DICTS else type(box)())
        return found

    def tensors(self) -> list[Tensor]:
        """Those that the modules held at the time of the copy."""
        kinds = list(map(type, self._contents))
        wanted = {kind for kind in set(kinds) if issubclass(kind, Tensor)}
        return list(compress(self._contents, map(wanted.__contains__, kinds)))

    def _inner_contents(self) -> list[object]:
        return [*chain.from_iterable(self._full), *chain.from_iterable(map(dict.values, self._dicts))]


def _is_same(box: Box, old: Box) -> bool:
    if len(box) != len(old) or not all(map(is_, box, old)):
        return False
    return not isinstance(box, dict) or all(map(is_, box.values(), old.values()))
