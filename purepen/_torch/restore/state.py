"""What a call's passes would have made of the caller's objects, had they not been put back."""

import dataclasses
import enum
from collections.abc import Collection, Iterator
from operator import is_
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._torch.compat.private import pytree

Box: TypeAlias = Any
"""A list, dict or set. A module's `__dict__` and its tables of tensors, children and hooks are such."""


class Special(enum.Enum):
    ABSENT = enum.auto()
    """The value of a key that a dict lacks."""
    CONTENTS = enum.auto()
    """The key of all that a list or a set holds."""


class Edit(NamedTuple):
    """A change to one entry of a dict, or to a list or a set as a whole."""

    box: Box
    key: Any
    old: Tree
    new: Tree

    def holds(self, value: Tree) -> bool:
        """Whether the box has `value` there now."""
        if self.key is Special.CONTENTS:
            return _has_contents(self.box, value)
        return entry(self.box, self.key) is value

    def put(self, value: Tree) -> None:
        """In place, since a hook may hold the box too."""
        if self.key is Special.CONTENTS:
            self.box.clear()
            (self.box.extend if isinstance(self.box, list) else self.box.update)(value)
        elif value is Special.ABSENT:
            self.box.pop(self.key, None)
        else:
            self.box[self.key] = value


def entry(box: Box, key: object) -> Tree:
    return box[key] if key in box else Special.ABSENT  # noqa: SIM401 (TorchScript's tables have no `get`)


def edits_since(box: Box, old: Box) -> Iterator[Edit]:
    """`old` is an earlier copy of the box."""
    if not isinstance(old, dict):
        if not _has_contents(box, old):
            yield Edit(box, Special.CONTENTS, old, box.copy())
        return
    new = dict(box.items())
    for key in {**old, **new}:
        if (before := old.get(key, Special.ABSENT)) is not (after := new.get(key, Special.ABSENT)):
            yield Edit(box, key, before, after)


class Write(NamedTuple):
    """`is_counted` unless autograd missed it, as it does with `.data` and running statistics."""

    values: Tensor
    is_counted: bool


@dataclasses.dataclass(slots=True)
class State:
    """It goes to `stats.buffers`, and to `backward()`.

    Attributes:
        writes: By the tensor that was overwritten.
        flags: The new `requires_grad` of each parameter for which it changed.
    """

    edits: list[Edit] = dataclasses.field(default_factory=list)
    writes: dict[Tensor, Write] = dataclasses.field(default_factory=dict)
    flags: dict[Tensor, bool] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.writes or self.edits or self.flags)

    def equals(self, other: "State") -> bool:
        ours, theirs = (pytree.tree_flatten(state._values()) for state in (self, other))
        return ours[1] == theirs[1] and all(map(_equal, ours[0], theirs[0]))

    def _values(self) -> Tree:
        return [write.values for write in self.writes.values()], [edit.new for edit in self.edits]


def _has_contents(box: Collection[object], contents: Box) -> bool:
    return (
        box == contents
        if isinstance(box, set)
        else len(box) == len(contents) and all(map(is_, box, contents))
    )


def _equal(a: Tree, b: Tree) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        return a.dtype == b.dtype and not a.is_meta and torch.equal(a, b)
    return isinstance(a, int | float | str | set) and a == b
