"""The modules that a call runs, and how to undo what its own thread does to their Python state."""

import collections
import itertools
import threading
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from purepen._torch import distributed
from purepen._torch.compat.features import find
from purepen._torch.compat.private import BUFFERS, FORWARD_HOOKS, PARAMETERS, is_lazy
from purepen._torch.libraries import Overrides
from purepen._torch.sandbox.state import Attribute, Box, State, has_contents, refill

_TORCHS_OWN = frozenset(vars(nn.Module())) - set(FORWARD_HOOKS)
BOXES = frozenset((list, dict, set, collections.OrderedDict, collections.defaultdict))
_IMMUTABLE = frozenset((int, float, bool, str, tuple, type(None)))
_SCRIPTED = find("jit.ScriptModule", ())
_SPECIAL = (nn.RNNBase, nn.DataParallel, nn.parallel.DistributedDataParallel, nn.Embedding, nn.EmbeddingBag)


class Modules:
    """What a call has learnt of the modules in play. Those that a function closes over join as they run.

    Attributes:
        ids: Of those whose attributes are put back. A lazy module's are not, while it is initialised.
        boxes: Their lists, dicts and sets, hook tables included.
        attributes: The other tensors that they hold, besides the call's parameters.
        overrides: The attributes that some need for the length of a pass.
        replicated: Those that `nn.DataParallel` runs on threads of its own, out of our sight.
        sparse: The ids of the weights whose gradients are to be sparse.
    """

    def __init__(self, *, initialising: bool = False) -> None:
        self._initialising = initialising
        self.all: dict[int, nn.Module] = {}
        self.ids: set[int] = set()
        self.boxes: list[Box] = []
        self.buffers: list[Tensor] = []
        self.attributes: list[Tensor] = []
        self.overrides: Overrides = []
        self.replicated: list[nn.Module] = []
        self.sparse: set[int] = set()
        self.wrappers = distributed.Wrappers()

    def add(self, modules: Sequence[nn.Module], overrides: Overrides) -> None:
        self.overrides += overrides
        for module in modules:
            self.all[id(module)] = module
            own = module.__dict__
            if buffers := own[BUFFERS] if BUFFERS in own else getattr(module, BUFFERS):
                self.buffers += [b for b in buffers.values() if b is not None and not nn.parameter.is_lazy(b)]
            if isinstance(module, _SCRIPTED) or (self._initialising and is_lazy(module)):
                continue
            self.ids.add(id(module))
            for value in map(own.get, own.keys() - _TORCHS_OWN):
                if (kind := type(value)) in _IMMUTABLE:
                    continue
                if kind in BOXES:
                    self.boxes.append(value)
                elif isinstance(value, Tensor):
                    self.attributes.append(value)
            if isinstance(module, _SPECIAL):
                self._add_special(module)

    def met(self, modules: Sequence[nn.Module], overrides: Overrides) -> "Modules":
        """Add closed-over modules, whose parameters are not the call's, and describe them alone."""
        new = Modules(initialising=self._initialising)
        for record in (new, self):
            record.add(modules, overrides)
            found = (tensor for module in modules for tensor in getattr(module, PARAMETERS).values())
            record.attributes += [p for p in found if p is not None and not nn.parameter.is_lazy(p)]
        return new

    def _add_special(self, module: nn.Module) -> None:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            self.wrappers.add([module])
            self.overrides.append((module, distributed.SILENCERS))
        elif isinstance(module, nn.RNNBase):  # it would move the parameters' memory
            self.overrides.append((module, {"flatten_parameters": lambda: None}))
        elif isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            self.replicated += module.modules()
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            self.sparse.update(map(id, module.parameters(recurse=False)))


class _Before(NamedTuple):
    """An attribute as it was, and the logs that have assigned it since."""

    attribute: Attribute
    logs: set["UndoLog"]


_before: dict[tuple[int, str], _Before] = {}
"""Shared, so that two threads that assign one attribute leave its first value, and not each other's."""
_lock = threading.RLock()


class UndoLog:
    """Puts back the attributes that one pass assigned, and the contents of the boxes that it changed."""

    def __init__(self) -> None:
        self._assigned: dict[tuple[int, str], nn.Module] = {}
        self._overridden: set[tuple[int, str]] = set()
        self._empty: list[Box] = []
        self._full: list[tuple[Box, Box]] = []

    def keep_boxes(self, boxes: Sequence[Box]) -> None:
        self._empty += itertools.filterfalse(None, boxes)
        self._full += [(box, box.copy()) for box in filter(None, boxes)]

    def before_assignment(self, module: nn.Module, name: str) -> None:
        key = id(module), name
        if key not in self._assigned:
            with _lock:
                self._assigned[key] = module
                if key not in _before:
                    _before[key] = _Before(Attribute.of(module, name), set())
                _before[key].logs.add(self)

    def assign(self, module: nn.Module, name: str, attribute: Attribute) -> None:
        self.before_assignment(module, name)
        attribute.put(module, name)

    def override(self, module: nn.Module, name: str, value: object) -> None:
        """An assignment of our own, which is no part of the critic's state."""
        self.before_assignment(module, name)
        self._overridden.add((id(module), name))
        module.__dict__[name] = value

    def note_changes(self, state: State) -> None:
        for key, module in self._assigned.items():
            if key not in self._overridden:
                state.assigned[module, key[1]] = Attribute.of(module, key[1])
        changed = [box for box, contents in self._full if not has_contents(box, contents)]
        for box in (*filter(None, self._empty), *changed, *(box for box, _ in state.filled.values())):
            state.filled[id(box)] = box, box.copy()

    def undo(self) -> None:
        """It may be interrupted, and called again."""
        for box in filter(None, self._empty):
            box.clear()
        for box, contents in reversed(self._full):
            if not has_contents(box, contents):
                refill(box, contents)
        self._empty, self._full = [], []
        for key, module in list(self._assigned.items()):
            with _lock:
                if (before := _before.get(key)) is not None:
                    before.logs.discard(self)
                    if not before.logs:
                        before.attribute.put(module, key[1])
                        del _before[key]
                del self._assigned[key]
