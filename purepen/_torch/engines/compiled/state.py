"""A description of all the Python state that a critic can read, to key its compiled code.

It is taken afresh at every call, and holds no reference to the critic. Tensors are described by their
layout and listed, so that their values can be the graph's inputs. State that cannot be described is refused.
"""

import collections
import contextvars
import dataclasses
import datetime
import enum
import functools
import io
import random
import types
import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from purepen._core.arrays import Tree
from purepen._core.errors import UnsupportedCritic
from purepen._torch.engines.compiled.reads import Reads, is_library

_PLAIN = {
    type(None),
    bool,
    int,
    str,
    bytes,
    range,
    type(...),
    torch.dtype,
    torch.device,
    torch.Size,
    types.CodeType,
}
_CHANGES_BY_ITSELF = (
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    torch.Generator,
    Iterator,
    io.IOBase,
)
_OUTSIDE_WORLD = {"time", "posix", "nt", "io", "_io", "secrets", "uuid"}
_UNSEEN_MODULES = {"torch", "purepen", "math", "sys", "builtins", "logging", "warnings", "typing"}
_MOST_PARTS = 1_000_000


def refused(reason: str) -> UnsupportedCritic:
    return UnsupportedCritic(
        f"compile=True needs a critic that one fixed graph can stand for, but {reason}. Keep changing values "
        "in tensors or attributes and draw with torch, or leave compile off."
    )


class PythonState:
    """`key` describes `roots`. `tensors` starts as `known`, and the three lists gain what is found."""

    def __init__(self, reads: Reads, known: Sequence[Tensor], roots: Iterable[object]) -> None:
        self.tensors = list(known)
        self.modules: list[nn.Module] = []
        self.wrappers: list[DistributedDataParallel] = []
        self._reads, self._parts = reads, list[Tree]()
        self._numbers = {id(tensor): ("tensor", number) for number, tensor in enumerate(known)}
        self._alive: list[object] = []
        for root in roots:
            self._add(root)
        for scope, names in reads.scopes.values():
            self._add_attributes(scope, names)
        self.key = tuple(self._parts)

    def _add(self, value: Tree) -> None:
        kind, parts = type(value), self._parts
        if kind in _PLAIN:
            parts.append(value)
        elif kind is float or kind is complex or isinstance(value, np.generic):
            parts.append(repr(value))
        elif id(value) in self._numbers:
            parts.append(self._numbers[id(value)])
        elif isinstance(value, Tensor):
            self._numbers[id(value)] = ("tensor", len(self.tensors))
            self.tensors.append(value)
            parts.append(layout(value))
        elif len(parts) > _MOST_PARTS:
            raise refused("it can reach too much Python state to check at every call")
        else:
            if kind is not tuple:  # equal tuples may or may not be one object
                self._numbers[id(value)] = ("object", len(self._alive))
                self._alive.append(value)
            parts.append(weakref.ref(kind))
            self._add_inside(value)
            parts.append(...)

    def _add_inside(self, value: Tree) -> None:
        if isinstance(value, DistributedDataParallel):
            self.wrappers.append(value)
            self._add(value.module)
        elif isinstance(value, nn.Module):
            self.modules.append(value)
            self._add_object(value)
        elif isinstance(value, dict | types.MappingProxyType):
            for key, item in list(value.items()):
                self._add(key)
                self._add(item)
        elif isinstance(value, tuple | list | set | frozenset | collections.deque):
            for item in list(value):
                self._add(item)
        elif isinstance(value, np.ndarray):
            self._add(
                (value.shape, str(value.dtype), value.tolist() if value.dtype == object else value.tobytes())
            )
        elif isinstance(value, _CHANGES_BY_ITSELF) or value is datetime.datetime or value is datetime.date:
            raise refused(
                f"it uses a {getattr(value, '__name__', type(value).__name__)}, which changes by itself"
            )
        elif isinstance(value, types.ModuleType):
            if value.__name__.partition(".")[0] not in _UNSEEN_MODULES:
                self._add_attributes(vars(value), self._reads.user_names)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, enum.Enum):
            self._add(value.name)
        elif not self._add_callable(value):
            self._add_object(value)

    def _add_callable(self, value: Tree) -> bool:
        if isinstance(value, types.FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or () if _is_filled(cell)]
            if is_library(value.__module__):  # only what a decorator wraps can be the user's
                self._add((value.__code__, *filter(callable, cells)))
            else:
                self._add((value.__code__, cells, value.__defaults__, value.__kwdefaults__, vars(value)))
        elif isinstance(value, functools.partial):
            self._add((value.func, value.args, value.keywords))
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._add((value.__func__, getattr(value, "__self__", None)))
        elif isinstance(value, property):
            self._add(value.fget)
        elif callable(value) and hasattr(value, "__self__"):  # compiled, and bound to an object or a module
            if getattr(value, "__module__", None) in _OUTSIDE_WORLD:
                raise refused(f"it calls {value.__module__}.{value.__name__}")
            self._add(
                (value.__name__, None if isinstance(value.__self__, types.ModuleType) else value.__self__)
            )
        else:
            return False
        return True

    def _add_object(self, value: Tree) -> None:
        if isinstance(value, contextvars.ContextVar | weakref.ref):
            self._add(value() if isinstance(value, weakref.ref) else value.get(None))
        attributes = getattr(value, "__dict__", None)
        if attributes is None:
            slots = [name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ())]
            attributes = {name: getattr(value, name) for name in slots if hasattr(value, name)}
            if not slots:
                self._parts.append(repr(value))
        # `astuple`, `asdict` and `replace` read a dataclass's fields by names that stand in no code.
        any_name = self._reads.any_name or dataclasses.is_dataclass(value)
        self._add_attributes(attributes, attributes if any_name else self._reads.names)
        if not is_library(type(value).__module__):
            self._add(type(value))

    def _add_class(self, cls: type) -> None:
        self._parts.append(weakref.ref(cls))
        for base in cls.__mro__:
            if not is_library(base.__module__):
                attributes = {name: item for name, item in vars(base).items() if not name.startswith("__")}
                self._add_attributes(attributes, attributes if self._reads.any_name else self._reads.names)
                self._add(vars(base).get("__call__"))

    def _add_attributes(self, attributes: Tree, names: Tree) -> None:
        for name, value in list(attributes.items()):
            if name in names and not (type(value) is collections.OrderedDict and not value):
                self._parts.append(name)
                self._add(value)


def layout(tensor: Tensor) -> tuple[Tree, ...]:
    if nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided:
        return (id(tensor),)
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


def _is_filled(cell: types.CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return False
    return True
