"""What a call's passes would have made of the caller's objects, had they not been undone."""

import copy
import dataclasses
import enum
from collections.abc import Collection
from operator import is_
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from purepen._core.arrays import Tree
from purepen._torch.compat.private import BUFFERS, CHILDREN, PARAMETERS, TRANSIENT, pytree

Box: TypeAlias = Any
"""A list, dict or set."""


class Absent(enum.Enum):
    ABSENT = enum.auto()


class Attribute(NamedTuple):
    """A name's entry in each of a module's four tables, and whether `state_dict` leaves it out."""

    plain: object
    parameter: object
    child: object
    buffer: Tree
    is_transient: bool

    @staticmethod
    def of(module: nn.Module, name: str) -> "Attribute":
        values = [table.get(name, Absent.ABSENT) for table in _tables(module)]
        return Attribute._make([*values, name in module.__dict__[TRANSIENT]])

    def put(self, module: nn.Module, name: str) -> None:
        for table, value in zip(_tables(module), self, strict=False):
            if value is Absent.ABSENT:
                table.pop(name, None)
            else:
                table[name] = value
        transient = module.__dict__[TRANSIENT]
        (transient.add if self.is_transient else transient.discard)(name)


class Write(NamedTuple):
    """`is_counted` unless autograd would have missed it, as it does with `.data` and running statistics."""

    target: Tensor
    values: Tensor
    is_counted: bool = False


@dataclasses.dataclass
class State:
    """It goes from pass to pass, to a `loss` or `extra`, and then to `stats.buffers` and `backward()`.

    Attributes:
        written: The latest copy of each tensor that was written to, by that tensor's id.
        assigned: By module and name.
        filled: Each list, dict or set that was changed, and its new contents, by its id.
        flags: Each parameter whose `requires_grad` was set, and to what, by its id.
        unused: Differentiable numbers that a pass stored and nothing has used, with the attribute's name.
        fault: Why it is incomplete, if it is.
    """

    written: dict[int, Write] = dataclasses.field(default_factory=dict)
    assigned: dict[tuple[nn.Module, str], Attribute] = dataclasses.field(default_factory=dict)
    filled: dict[int, tuple[Box, Box]] = dataclasses.field(default_factory=dict)
    flags: dict[int, tuple[Tensor, bool]] = dataclasses.field(default_factory=dict)
    unused: list[tuple[str, Tensor]] = dataclasses.field(default_factory=list)
    fault: str | None = None

    def __bool__(self) -> bool:
        return bool(self.written or self.assigned or self.filled or self.flags or self.fault)

    def copy(self) -> "State":
        return State(*map(copy.copy, vars(self).values()))

    def equals(self, other: "State") -> bool:
        ours, theirs = (pytree.tree_flatten(state._values()) for state in (self, other))
        return ours[1] == theirs[1] and all(map(_equal, ours[0], theirs[0]))

    def _values(self) -> Tree:
        written = [write.values for write in self.written.values()]
        return written, list(self.assigned.values()), [contents for _, contents in self.filled.values()]


def has_contents(box: Collection[object], contents: Box) -> bool:
    if len(box) != len(contents) or not all(map(is_, box, contents)):
        return False
    return not isinstance(box, dict) or all(map(is_, box.values(), contents.values()))


def refill(box: Box, contents: Box) -> None:
    """Rather than swap it, since a hook may hold it too."""
    box.clear()
    (box.extend if isinstance(box, list) else box.update)(contents)


def _tables(module: nn.Module) -> list[dict[str, object]]:
    own = module.__dict__
    return [own, own[PARAMETERS], own[CHILDREN], own[BUFFERS]]


def _equal(a: Tree, b: Tree) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        return a.dtype == b.dtype and not a.is_meta and torch.equal(a, b)
    return isinstance(a, int | float | str | set) and a == b
