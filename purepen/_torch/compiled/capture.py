"""Run `script.passes` under Dynamo's guards, and capture it again when they fail."""

import collections
import functools
import itertools
import re
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn.parallel import DistributedDataParallel

from purepen._core.annealing import Annealing
from purepen._core.arrays import Tree
from purepen._core.errors import warn
from purepen._core.options import Function
from purepen._torch.arrays import Argument
from purepen._torch.compat import dynamo
from purepen._torch.compat.dynamo import Translator, Variable
from purepen._torch.compiled import script
from purepen._torch.compiled.program import Program

Trees = dict[str, Tree] | None
MOST_VARIANTS, _MISSES_BEFORE_WARNING = 32, 3
_numbers, _local = itertools.count(), threading.local()
_capturing = threading.RLock()  # torch's tracers keep global state


class Variant:
    """What Dynamo calls in place of one captured graph.

    Attributes:
        modules: Those that a function closes over. Dynamo guards that they are these very ones.
        is_pure: Whether Dynamo's code leaves every Python object as it is.
        is_repeatable: Whether it has shown that it needs no `Attempt`.
    """

    def __init__(self, program: Program, modules: Sequence[nn.Module], *, is_pure: bool) -> None:
        self.program, self.modules, self.is_pure = program, list(map(weakref.ref, modules)), is_pure
        self.is_repeatable = False

    def outputs(self, *inputs: Argument) -> Sequence[Argument]:
        return _local.caller.outputs(self, inputs)


class Caller(Protocol):
    """The call on whose behalf the script runs."""

    def outputs(self, variant: Variant, inputs: Sequence[Argument]) -> Sequence[Argument]:
        """Run its program, and give those of the results that are the captured graph's own outputs."""


class Capturer(Caller, Protocol):
    def program(self, module: GraphModule, inputs: list[Argument]) -> Program: ...

    def meets(self, module: nn.Module) -> bool:
        """Whether this module, which is about to run, is one that the call was not given."""


class Script:
    """A copy of `script.passes`. Dynamo keeps its variants, and notes which sizes change, by the code."""

    def __init__(self) -> None:
        name = f"passes_{next(_numbers)}"
        code = script.passes.__code__.replace(co_name=name, co_qualname=name)
        self._passes = types.FunctionType(code, vars(script))
        weakref.finalize(self, dynamo.forget, code).atexit = False
        self._variants, self._misses = 0, collections.Counter[str]()
        self._reasons: list[str] = []  # why each variant does not serve a capture's call, the latest first
        self.annealing, self._numpy_floats = Annealing(), dict[str, float]()
        self.uncompiled = weakref.WeakValueDictionary[int, object]()  # the critics that it could not serve

    def run(self, caller: Caller, arguments: Sequence[object], callback: object = False) -> Trees:
        """Run a variant, or else the one that Dynamo's `callback` makes. None if there is neither."""
        outer, _local.caller = getattr(_local, "caller", None), caller
        try:
            return dynamo.run(callback, self._passes, arguments)
        finally:
            _local.caller = outer

    def capture(self, caller: Capturer, arguments: Sequence[object]) -> Trees:
        """Make a variant, and run it. None if Dynamo is disabled, or stands aside for a dispatch mode."""
        with _capturing:
            if self._variants >= MOST_VARIANTS:
                dynamo.forget(self._passes.__code__)
                self._variants = 0
            self._reasons.clear()
            run = functools.partial(self.run, caller, arguments)
            found = _Capture(caller).of(run, self._reasons.append, self._numpy_floats)
        self._variants += 1
        if self._reasons:
            self._note(self._reasons[0])
        return found

    def _note(self, miss: str) -> None:
        """Why the latest variant did not serve. One reason that keeps coming back earns a warning."""
        miss = " ".join(re.sub(r"^[\d/]+: ", "", miss.partition("\n")[0]).split())
        has_warned = _MISSES_BEFORE_WARNING in self._misses.values()
        self._misses[kind := re.sub(r"-?\d[\d.e+-]*", "", miss.partition("#")[0]).strip()] += not has_warned
        if self._misses[kind] == _MISSES_BEFORE_WARNING and not has_warned:
            remedy = "Keep a changing number in a tensor, pad a size it loops over, or leave compile off"
            warn(f"compile=True keeps compiling this critic, because this no longer holds: {miss}. {remedy}.")


class _Capture:
    """`dynamo.Detours`, and the backend."""

    def __init__(self, caller: Capturer) -> None:
        self._caller, self._modules, self._applying = caller, dict[int, nn.Module](), list[type]()
        self._error: BaseException | None = None

    def of(self, run: Callable[[object], Trees], on_miss: Function, numbers: dict[str, float]) -> Trees:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The .grad attribute|Dynamo ")  # both are Dynamo's own
                changes = dynamo.for_capturing(self, numbers)
                return dynamo.patched(changes, lambda: run(dynamo.callback(self._backend, on_miss)))
        except dynamo.Failure:
            if self._error is None:
                raise
            raise self._error from self._error.__cause__
        finally:  # Dynamo keeps its backend
            del self._caller, self._modules, self._error

    def module(self, dynamo: Translator, module: nn.Module, args: Any, kwargs: Any) -> Variable:
        if self._caller.meets(module):
            self._modules[id(module)] = module
            dynamo.follow(script.identify, dynamo.callee)
        if isinstance(module, DistributedDataParallel):
            return dynamo.follow(script.through, dynamo.callee, *args, **kwargs)
        return None

    def function(self, dynamo: Translator, function: type[torch.autograd.Function], args: Any) -> Variable:
        has_setup = function.setup_context is not torch.autograd.Function.setup_context
        goes_back, nothing = function not in self._applying, dynamo.variable(None)
        try:
            self._applying.append(function)
            return dynamo.follow(
                script.custom_function,
                dynamo.variable(script.mark_for(function)),
                dynamo.method("forward"),
                dynamo.method("setup_context") if has_setup else nothing,
                dynamo.method("backward") if goes_back else nothing,
                *args,
            )
        finally:
            self._applying.pop()

    def _backend(self, module: GraphModule, inputs: list[Argument]) -> Any:
        try:
            self._error = None
            program = self._caller.program(module, inputs)
        except Exception as error:
            self._error = error
            raise
        return Variant(program, list(self._modules.values()), is_pure=not dynamo.has_side_effects()).outputs
