"""Let modules run on stand-in parameters and copied buffers, and leave no trace on them."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from purepen._plan import Job
from purepen._torch import arrays as xp
from purepen._torch import distributed, rng
from purepen._torch.features import find
from purepen._torch.parameters import Parameters, submodules
from purepen._torch.private import (
    BUFFERS,
    CHILDREN,
    FORWARD_HOOKS,
    PARAMETERS,
    forget_optimised_script,
    function_modes_off,
)
from purepen._torch.writes import UndoLog

Buffers = dict[tuple[int, str], Tensor | None]
"""Buffers as a run left them, by their module's id and their name."""

_HANDLED_OR_FIXED = frozenset(vars(nn.Module())) - set(FORWARD_HOOKS)
_SCRIPTED = find("jit.ScriptModule", ())
_BOXES = (list, dict, set, collections.OrderedDict, collections.defaultdict)


class Uninitialised(Exception):
    """A lazy module has to see data once before it has parameters to stand in for."""


class Isolation:
    """Gives each module a scratch `__dict__` for one run, and its own back afterwards."""

    def __init__(
        self,
        parameter: Callable[[Tensor], Tensor],
        buffer: Callable[[Tensor], Tensor],
        buffers: Buffers,
        undo: UndoLog,
    ):
        self._parameter, self._buffer, self._buffers, self._undo = parameter, buffer, buffers, undo
        self._kept: dict[int, tuple[nn.Module, dict[str, Any], list[Any]]] = {}

    def enter(self, modules: Sequence[nn.Module]) -> None:
        for module in modules:
            if id(module) in self._kept:
                continue
            if isinstance(module, _SCRIPTED):
                self._enter_scripted(module)
                continue
            own = module.__dict__
            scratch = own.copy()
            if parameters := own[PARAMETERS]:
                scratch[PARAMETERS] = {
                    name: None if tensor is None else self._parameter(tensor)
                    for name, tensor in parameters.items()
                }
            scratch[BUFFERS] = buffers = {}
            for name, tensor in own[BUFFERS].items():
                buffers[name] = self._fresh_buffer(module, name, tensor)
            scratch[CHILDREN] = own[CHILDREN].copy()
            distributed.unwrap(module, scratch)
            if isinstance(module, nn.RNNBase):  # the stand-ins already lie where cuDNN put the weights
                scratch["flatten_parameters"] = lambda: None
            attributes = [own[name] for name in own.keys() - _HANDLED_OR_FIXED]
            self._undo.frozen += [value for value in attributes if isinstance(value, Tensor)]
            self._kept[id(module)] = (
                module,
                own,
                [(box, box.copy() if box else ()) for box in attributes if type(box) in _BOXES],
            )
            object.__setattr__(module, "__dict__", scratch)

    def leave(self, down_to: int = 0) -> None:
        while len(self._kept) > down_to:
            module, own, boxes = self._kept.popitem()[1]
            for box, contents in boxes:  # refilled rather than swapped, since a hook may hold them too
                if box or contents:
                    box.clear()
                    (box.extend if isinstance(box, list) else box.update)(contents)
            for name, tensor in getattr(module, BUFFERS).items():
                self._buffers[id(module), name] = tensor
            if isinstance(module, _SCRIPTED):
                for name, tensor in own.items():
                    setattr(module, name, tensor)
            else:
                object.__setattr__(module, "__dict__", own)

    def _enter_scripted(self, module: nn.Module) -> None:
        """TorchScript keeps its tensors in C++, so they are swapped one by one."""
        rng.before_draw()
        forget_optimised_script(module)
        parameters, buffers = (dict(getattr(module, table).items()) for table in (PARAMETERS, BUFFERS))
        self._kept[id(module)] = module, parameters | buffers, []
        for name, tensor in parameters.items():
            setattr(module, name, None if tensor is None else self._parameter(tensor))
        for name, tensor in buffers.items():
            setattr(module, name, self._fresh_buffer(module, name, tensor))

    def _fresh_buffer(self, module: nn.Module, name: str, own: Tensor | None) -> Tensor | None:
        latest = self._buffers.get((id(module), name), own)
        return None if latest is None else self._buffer(latest)

    @contextlib.contextmanager
    def of_called_modules(self, on_sight: Callable[[list[nn.Module]], None]) -> Iterator[None]:
        """Also isolate modules that a function closes over, each for the length of its call."""
        thread = threading.get_ident()
        open_calls: list[tuple[nn.Module, int]] = []

        def before(module: nn.Module, args: Any) -> None:
            if threading.get_ident() == thread and id(module) not in self._kept:
                modules = submodules([module])
                with function_modes_off():
                    on_sight(modules)
                    open_calls.append((module, len(self._kept)))
                    self.enter(modules)

        def after(module: nn.Module, args: Any, output: Any) -> None:
            if threading.get_ident() == thread and open_calls and open_calls[-1][0] is module:
                self.leave(open_calls.pop()[1])

        with register_module_forward_pre_hook(before), register_module_forward_hook(after, always_call=True):
            yield


def initialise_lazy(parameters: Parameters, job: Job) -> None:
    """Run the critic as it is, in eval mode so that no statistics move."""
    leading, _ = parameters.bind(parameters.tensors)
    x, arrays = job.sites[0].x, job.sites[0].arrays
    modes: dict[nn.Module, bool] = {}

    def to_eval(module: nn.Module, args: Any) -> None:
        modes.setdefault(module, module.training)
        module.training = False

    try:
        with torch.no_grad(), register_module_forward_pre_hook(to_eval):
            job.callers[0](xp, functools.partial(parameters.critic_fn, *leading), x, arrays)
    finally:
        for module, training in modes.items():
            module.training = training
