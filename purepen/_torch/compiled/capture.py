"""Run `script.passes` under Dynamo's guards, and capture it again when they fail."""

import collections
import itertools
import logging
import re
import threading
import types
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn.parallel import DistributedDataParallel

from purepen._core.arrays import Tree
from purepen._core.errors import warn
from purepen._core.options import Function
from purepen._torch.arrays import Argument
from purepen._torch.compat import dynamo
from purepen._torch.compat.dynamo import Translator, Variable
from purepen._torch.compiled import script
from purepen._torch.compiled.program import Program

MOST_VARIANTS = 32
_MISSES_BEFORE_WARNING = 3
_LOGGING = {
    getattr(home, level)
    for home in (logging, logging.Logger)
    for level in ("debug", "info", "warning", "error")
}
_SETTINGS: dict[str, object] = {
    "allow_rnn": True,
    "trace_autograd_ops": True,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    "reorderable_logging_functions": {print, warnings.warn},
    "ignore_logger_methods": _LOGGING,
    # What Dynamo would otherwise miss, or change:
    "skip_nnmodule_hook_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "use_numpy_random_stream": True,
    "suppress_errors": False,
    "optimize_ddp": False,
    # A whole number that changes becomes an input. A float could only be read back from the device.
    "allow_unspec_int_on_nn_module": True,
    "specialize_float": True,
    "automatic_dynamic_local_pgo": False,
    **dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), 2**31),
}
_numbers = itertools.count()
_capturing = threading.RLock()  # torch's tracers keep global state


class Variant:
    """What Dynamo calls in place of one captured graph.

    Attributes:
        modules: Those that a function closes over. Dynamo guards that they are these very ones.
        is_pure: Whether Dynamo's code leaves every Python object as it is.
        is_repeatable: Whether it has shown that it needs no `Run`.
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


_local = threading.local()


class Script:
    """A copy of `script.passes`. Dynamo keeps its variants, and notes which sizes change, by the code."""

    def __init__(self) -> None:
        name = f"passes_{next(_numbers)}"
        code = script.passes.__code__.replace(co_name=name, co_qualname=name)
        self._passes = types.FunctionType(code, vars(script))
        weakref.finalize(self, dynamo.forget, code).atexit = False
        self._variants, self._misses, self._has_warned = 0, collections.Counter[str](), False
        self._reasons: list[str] = []
        """Each variant that does not serve a capture's call says why here, the latest first."""
        self._unfollowed: set[type] = set()
        """The custom Functions whose backward Dynamo cannot follow."""

    def run(self, caller: Caller, arguments: Sequence[object]) -> dict[str, Tree] | None:
        """None if no variant serves."""
        outer, _local.caller = getattr(_local, "caller", None), caller
        try:
            return dynamo.cached(self._passes, *arguments)
        finally:
            _local.caller = outer

    def capture(self, caller: Capturer, arguments: Sequence[object]) -> dict[str, Tree] | None:
        """Make a variant, and run it. None if Dynamo stands aside, as it does under a dispatch mode."""
        outer, _local.caller = getattr(_local, "caller", None), caller
        try:
            with _capturing:
                if self._variants >= MOST_VARIANTS:
                    dynamo.forget(self._passes.__code__)
                    self._variants = 0
                found = self._captured(caller, arguments)
        finally:
            _local.caller = outer
        self._variants += 1
        if self._reasons:
            self._note(self._reasons[0])
        return found

    def _captured(self, caller: Capturer, arguments: Sequence[object]) -> dict[str, Tree] | None:
        while True:
            self._reasons.clear()
            known = len(self._unfollowed)
            try:
                return _Capture(caller, self._unfollowed).of(self._passes, arguments, self._reasons.append)
            except dynamo.Failure:
                if len(self._unfollowed) == known:
                    raise

    def _note(self, miss: str) -> None:
        """Why the latest variant did not serve. One reason that keeps coming back earns a warning."""
        miss = " ".join(re.sub(r"^[\d/]+: ", "", miss.partition("\n")[0]).split())
        self._misses[kind := re.sub(r"-?\d[\d.e+-]*", "", miss.partition("#")[0]).strip()] += 1
        if self._misses[kind] == _MISSES_BEFORE_WARNING and not self._has_warned:
            self._has_warned = True
            warn(
                f"compile=True keeps compiling this critic again, because this no longer holds: {miss}. Keep "
                "a number that changes in a tensor, pad a size that the critic loops over, or leave compile "
                "off."
            )


class _Capture:
    """`dynamo.Detours`, and the backend."""

    def __init__(self, caller: Capturer, unfollowed: set[type]) -> None:
        self._caller, self._unfollowed = caller, unfollowed
        self._modules: dict[int, nn.Module] = {}
        self._applying: list[type] = []
        self._error: BaseException | None = None

    def of(self, passes: Function, arguments: Sequence[object], on_miss: Function) -> dict[str, Tree] | None:
        try:
            with dynamo.configured(_SETTINGS), dynamo.detoured(self), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The .grad attribute")  # which Dynamo itself reads
                return dynamo.captured(passes, arguments, self._backend, on_miss)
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
        objects, nothing = dynamo.objects(args), dynamo.variable(None)
        has_setup = function.setup_context is not torch.autograd.Function.setup_context
        goes_back = function not in self._applying and function not in self._unfollowed
        known = len(self._unfollowed)
        try:
            self._applying.append(function)
            return dynamo.follow(
                script.custom_function,
                dynamo.variable(script.mark_for(function, objects)),
                dynamo.variable(tuple(objects)),
                dynamo.method("forward"),
                dynamo.method("setup_context") if has_setup else nothing,
                dynamo.method("backward") if goes_back else nothing,
                *args,
            )
        except Exception:
            self._unfollowed.update([function] if len(self._unfollowed) == known else [])
            raise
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
