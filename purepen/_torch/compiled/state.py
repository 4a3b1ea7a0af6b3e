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
import itertools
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
from purepen._torch.compat.private import PARAMETERS
from purepen._torch.compiled.reads import Reads, is_library
from purepen._torch.restore.boxes import BOXES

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
_MAPPINGS, _COLLECTIONS = (dict, types.MappingProxyType), (tuple, list, set, frozenset, collections.deque)
# A module's tensors, children and hooks. Most are empty, and those of state_dict play no part in a pass.
_TORCHS_TABLES = frozenset(name for name, value in vars(nn.Module()).items() if isinstance(value, dict))
_TABLES = sorted(name for name in _TORCHS_TABLES if "state_dict" not in name)
_ABSENT = object()


def refused(
    reason: str, remedy: str = "Keep changing values in tensors or attributes and draw with torch"
) -> UnsupportedCritic:
    return UnsupportedCritic(
        f"compile=True needs a critic that one fixed graph can stand for, but {reason}. {remedy}, or leave "
        "compile off."
    )


class PythonState:
    """`key` describes `roots`. `tensors` starts as `known`, and the three lists gain what is found."""

    def __init__(self, reads: Reads, known: Sequence[Tensor], roots: Iterable[object]) -> None:
        self.tensors = list(known)
        self.modules: list[nn.Module] = []
        self.wrappers: list[DistributedDataParallel] = []
        self._reads, self._parts = reads, list[Tree]()
        self._numbers: dict[int, tuple[type, int]] = {id(t): (Tensor, n) for n, t in enumerate(known)}
        self._alive: list[object] = []
        for root in roots:
            self._add(root)
        for scope, names in reads.scopes.values():
            self._add_attributes(scope, names)
        self.key = tuple(self._parts)

    def objects(self) -> list[object]:
        """The tensors first, and then all else that a pass may change."""
        boxes = [box for module in self.modules for box in vars(module).values() if type(box) in BOXES]
        return [*self.tensors, *map(vars, self.modules), *boxes]

    def _add(self, value: Tree) -> None:
        """It runs for every part of the critic at every call, so the common kinds come first."""
        kind, parts = type(value), self._parts
        if (number := self._numbers.get(id(value))) is not None:
            parts.append(number)
        elif kind in _PLAIN or (kind is tuple and _PLAIN.issuperset(map(type, value))):
            parts.append(value)
        elif kind is float or kind is complex or isinstance(value, np.generic):
            parts.append(repr(value))
        elif issubclass(kind, Tensor):
            self._numbers[id(value)] = Tensor, len(self.tensors)
            self.tensors.append(value)
            parts.append(layout(value))
        elif len(parts) > _MOST_PARTS:
            raise refused("it can reach too much Python state to check at every call")
        else:
            if kind is not tuple:  # equal tuples may or may not be one object
                self._numbers[id(value)] = object, len(self._alive)
                self._alive.append(value)
            parts.append(weakref.ref(kind))
            (self._add_module if issubclass(kind, nn.Module) else self._add_inside)(value)
            parts.append(...)

    def _add_module(self, module: nn.Module) -> None:
        if isinstance(module, DistributedDataParallel):
            self.wrappers.append(module)
            return self._add(module.module)
        self.modules.append(module)
        own, kind, parts = vars(module), type(module), self._parts
        if type(own.get(PARAMETERS)) is not dict or hasattr(kind, "__dataclass_fields__"):
            return self._add_object(module)
        for name in itertools.compress(_TABLES, map(own.get, _TABLES)):
            parts.append((name, *own[name]))
            for item in own[name].values():
                self._add(item)
        self._add_attributes(own, self._read(itertools.filterfalse(_TORCHS_TABLES.__contains__, own)))
        return None if is_library(kind.__module__) else self._add(kind)

    def _add_inside(self, value: Tree) -> None:
        if isinstance(value, _MAPPINGS):
            for key, item in list(value.items()):
                self._add(key)
                self._add(item)
        elif isinstance(value, _COLLECTIONS):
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
                self._add_attributes(vars(value), sorted(self._reads.user_names & vars(value).keys()))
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
        self._add_attributes(attributes, self._read(attributes, any_name=dataclasses.is_dataclass(value)))
        if not is_library(type(value).__module__):
            self._add(type(value))

    def _add_class(self, cls: type) -> None:
        self._parts.append(weakref.ref(cls))
        for base in cls.__mro__:
            if not is_library(base.__module__):
                attributes = {name: item for name, item in vars(base).items() if not name.startswith("__")}
                self._add_attributes(attributes, self._read(attributes))
                self._add(vars(base).get("__call__"))

    def _add_attributes(self, attributes: Tree, names: Iterable[str]) -> None:
        """Those of `names` that it has."""
        parts = self._parts
        for name in names:
            if (value := attributes.get(name, _ABSENT)) is not _ABSENT:
                parts.append(name)
                (parts.append if type(value) in _PLAIN else self._add)(value)

    def _read(self, attributes: Tree, *, any_name: bool = False) -> list[str]:
        """The names among `attributes` that the critic's code may read."""
        names = self._reads.names
        return list(
            attributes if any_name or self._reads.any_name else filter(names.__contains__, attributes)
        )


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
