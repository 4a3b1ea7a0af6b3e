"""The private names of Dynamo and Inductor that `compile=True` uses. Importing this loads Dynamo."""

import contextlib
import functools
import inspect
import logging
import operator
import threading
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar
from unittest import mock

import numpy as np
import torch
import torch._dynamo
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import trace_rules
from torch._dynamo.exc import TorchDynamoException as Failure
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    AutogradFunctionVariable,
    ConstantVariable,
    NumpyVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    UnspecializedNNModuleVariable,
    UserDefinedClassVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import TracingContext
from torch._prims_common import suggest_memory_format
from torch.fx import GraphModule
from torch.utils._device import DeviceContext, _device_constructors

from purepen._core.options import Function
from purepen._torch.compat.private import BUFFERS, function_modes
from purepen._torch.settings import ensuring

__all__ = ["Failure"]

T = TypeVar("T")
Variable: TypeAlias = Any
"""What Dynamo has in place of a Python value."""

Changes: TypeAlias = list[tuple[object, str, object]]
"""Attributes to set for a while: the owner, the name and the value."""

forget: Callable[[types.CodeType], None] = torch._dynamo.eval_frame.remove_from_cache
memory_format: Callable[[Tensor], torch.memory_format] = suggest_memory_format
weight_norm_backward = torch.ops.aten._weight_norm_interface_backward.default
lazy_zeros = torch.ops.aten._efficientzerotensor.default
SETTING_MEMORY = "set_", Tensor.set_, getattr(torch.ops.aten, "shallow_copy_data_", "set_")
"""The targets in Dynamo's graph of `tensor.set_(...)` and `tensor.data = ...`."""
_LEVELS = "debug", "info", "warning", "error"
_SETTINGS: dict[str, object] = {
    "allow_rnn": True,
    "trace_autograd_ops": True,
    "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
    "reorderable_logging_functions": {print, warnings.warn},
    "ignore_logger_methods": {getattr(home, name) for home in (logging, logging.Logger) for name in _LEVELS},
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


def callback(backend: Function, on_miss: Callable[[str], None]) -> object:
    """The frame callback of `torch.compile(fullgraph=True)`, or False under `TORCHDYNAMO_DISABLE`.

    `on_miss` is told why each earlier capture did not serve.
    """
    context = torch._dynamo.optimize(backend, nopython=True, guard_fail_fn=lambda miss: on_miss(miss.reason))
    torch._dynamo.eval_frame.TorchPatcher.patch()
    return getattr(context, "callback", False)


def run(callback: Any, function: Callable[..., T], args: Sequence[object]) -> T:
    """Call `function` by the code that Dynamo has or that a `callback` makes, or else as plain Python.

    Dynamo's own wrappers obey the stance, which a call has set to `force_eager`.
    """
    before = set_eval_frame(callback)
    try:
        return function(*args)
    finally:
        set_eval_frame(before)


def patched(changes: Changes, fn: Callable[[], T]) -> T:
    """`fn()`, with those of the changes that this torch has an attribute for. Ctrl-C leaves none behind."""
    changes = [change for change in changes if hasattr(*change[:2])]
    before = [(owner, name, getattr(owner, name)) for owner, name, _ in changes]

    def make(changes: Changes) -> None:
        for change in changes:
            setattr(*change)

    def with_changes() -> T:
        make(changes)
        return fn()

    return ensuring(with_changes, lambda: make(before))


def followable(getter: Any) -> Function | None:
    """A Python twin of an `operator.itemgetter` or `attrgetter`, which Dynamo cannot call; else None."""
    if not isinstance(getter, operator.itemgetter | operator.attrgetter):
        return None
    is_item, keys = isinstance(getter, operator.itemgetter), getter.__reduce__()[1]

    def get(tree: Any) -> Any:
        found = [tree[key] if is_item else functools.reduce(getattr, key.split("."), tree) for key in keys]
        return found[0] if len(found) == 1 else tuple(found)

    return get


def default_device() -> torch.device | None:
    """The device of `torch.set_default_device` or of `with torch.device(...)`, if either is in force."""
    modes = (mode for mode in reversed(function_modes()) if isinstance(mode, DeviceContext))
    return next((mode.device for mode in modes), None)


def cudnn_settings() -> tuple[object, ...]:
    """The settings that choose cuDNN's kernels, and that Dynamo does not guard."""
    cudnn: Any = torch.backends.cudnn
    return cudnn.enabled, cudnn.deterministic, cudnn.conv.fp32_precision if _BY_OP else cudnn.allow_tf32


_BY_OP = hasattr(torch.backends.cudnn, "conv")


def copy_all(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy the second of each pair into the first. On a GPU that is one kernel for each dtype."""
    for dtype in {target.dtype for target, _ in pairs}:
        targets, sources = zip(*[pair for pair in pairs if pair[0].dtype is dtype], strict=True)
        torch._foreach_copy_(targets, sources)


def fake_mode() -> Any:
    """The fake mode whose symbolic sizes Dynamo will guard. Only a backend can ask."""
    return TracingContext.get().fake_mode


def accepting_real_tensors() -> contextlib.AbstractContextManager[object]:
    return mock.patch.object(fake_mode(), "allow_non_fake_inputs", True)


def has_side_effects() -> bool:
    """Whether the captured code changes any object that it did not make. Only a backend can ask."""
    changed = InstructionTranslator.current_tx().output.side_effects._get_modified_vars()
    is_new = AttributeMutationNew | ValueMutationNew
    return not all(isinstance(item.mutation_type, is_new) or _holds_what_it_held(item) for item in changed)


def _holds_what_it_held(table: Variable) -> bool:
    """Spectral norm overwrites its buffers, and then assigns each to its own name."""

    def held(items: dict[Any, Variable]) -> dict[object, int]:
        tensors = {getattr(key, "vt", key).as_python_constant(): item for key, item in items.items()}
        return {name: id(item.as_proxy().node.meta["example_value"]) for name, item in tensors.items()}

    is_of_buffers = getattr(table.source, "member", None) == BUFFERS and hasattr(table, "original_items")
    items = [*table.items.values(), *table.original_items.values()] if is_of_buffers else [None]
    return all(isinstance(item, TensorVariable) for item in items) and held(table.items) == held(
        table.original_items
    )


def hint(size: Any) -> Any:
    """What a symbolic number was in the call that is being captured."""
    return size.node.hint if isinstance(size, torch.SymInt | torch.SymFloat | torch.SymBool) else size


def inductor(graph: GraphModule, examples: list[Any], options: dict[str, bool]) -> Function:
    """`torch.compile` would capture the graph again."""
    from torch._inductor import compile, list_options, lowering
    from torch._inductor.codegen.cpp import CppKernel, CppScheduling

    options = {name: value for name, value in options.items() if name in list_options()}
    # This fusion has no switch, and miscompiles layer norm's second derivative beside a transpose.
    changes: Changes = [(CppScheduling, "can_fuse_vertical_outer_loop", lambda *_: False)]
    cascades: Any = getattr(CppKernel, "need_use_acc_helper", None)

    def cascades_if_varying(kernel: Any, kind: str, dtype: torch.dtype, use_scalar: bool) -> object:
        """Inductor would ask whether a sum is long, and so compile again for each one that becomes so."""
        sizes = kernel.call_ranges[kernel.reduction_depth :] if (kind, dtype) == ("sum", torch.float) else ()
        return any(getattr(size, "free_symbols", ()) for size in sizes) or cascades(
            kernel, kind, dtype, use_scalar
        )

    changes.append((CppKernel, "need_use_acc_helper", cascades_if_varying))
    # From torch 2.13 this op's lowering fixes the image's size, only to call the same kernel.
    op = torch.ops.aten.convolution_backward.default
    with mock.patch.dict(lowering.lowerings, {op: lowering.fallback_handler(op, add_to_fallback_set=False)}):
        return patched(changes, lambda: compile(graph, examples, options))


class Translator:
    """Dynamo, in the middle of a call that it is following."""

    def __init__(self, tx: Any, callee: Variable) -> None:
        self._tx, self.callee = tx, callee

    def follow(self, function: Function, *args: Variable, **kwargs: Variable) -> Variable:
        return self.variable(function).call_function(self._tx, list(args), kwargs)

    def variable(self, value: object) -> Variable:
        return VariableTracker.build(self._tx, value)

    def method(self, name: str) -> Variable:
        """A static method of the Function that is being applied."""
        source = self.callee.source and AttrSource(self.callee.source, name)
        return VariableTracker.build(self._tx, getattr(self.callee.fn_cls, name), source)


class Detours(Protocol):
    """Methods that give what Dynamo is to take for a call's result, or None to leave the call to Dynamo."""

    def module(self, dynamo: Translator, module: nn.Module, args: Any, kwargs: Any) -> Variable: ...

    def function(
        self, dynamo: Translator, function: type[torch.autograd.Function], args: Any
    ) -> Variable: ...


def for_capturing(detours: Detours, numbers: dict[str, float]) -> Changes:
    """Our settings, and what this thread's Dynamo is to do otherwise. `numbers` lasts between captures."""
    thread, device = threading.get_ident(), default_device()

    def detour(owner: type, name: str, ours: Function) -> tuple[object, str, object]:
        original: Any = getattr(owner, name, None)

        def method(*args: Any) -> Variable:
            found = ours(*args) if threading.get_ident() == thread else None
            return original(*args) if found is None else found

        return owner, name, method

    def module(self: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
        return self.source and detours.module(Translator(tx, self), self.value, args, kwargs)

    def function(self: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
        return detours.function(Translator(tx, self), self.fn_cls, args)

    def factory(self: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
        """Dynamo forgets the default device for some, such as `arange` and `randint`."""
        if device and self.value in _device_constructors() and "device" not in kwargs:
            return self.call_function(tx, args, {**kwargs, "device": VariableTracker.build(tx, device)})
        return None

    def number(builder: Any, value: object) -> Variable:
        """A NumPy float, such as a gain, would be a tensor on the CPU. Only one that changes need be."""
        if type(value) is not np.float64 or numbers.setdefault(repr(builder.source), value) != value:
            return None
        install_guard(builder.source.make_guard(GuardBuilder.EQUALS_MATCH))
        return ConstantVariable.create(float(value))

    return [
        *((torch._dynamo.config, name, value) for name, value in _SETTINGS.items()),
        detour(UnspecializedNNModuleVariable, "call_function", module),
        detour(UnspecializedNNModuleVariable, "var_getattr", _held_op),
        detour(AutogradFunctionVariable, "call_apply", function),
        detour(AutogradFunctionVariable, "var_getattr", _class_attribute),
        detour(AutogradFunctionVariable, "tp_getattro_impl", _class_attribute),  # its name in torch 2.16
        detour(TorchInGraphFunctionVariable, "call_function", factory),
        detour(VariableBuilder, "_wrap", number),
        detour(NumpyVariable, "call_function", _of_constants),
        detour(UserDefinedClassVariable, "call_function", _warning_filter),
        (GuardBuilder, "SEQUENCE_LENGTH", _guard_length),
        # Under a function mode, such as a default device, Dynamo would go into it and stop at its `super()`.
        (trace_rules, "is_callable_allowed", lambda fn: fn is Tensor.unflatten or _IS_ALLOWED(fn)),
        # It logs a traceback for each op that it cannot follow, of which our one warning tells.
        (logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
        # Torch 2.11 fails to write our settings to its metrics, and logs an error at each capture.
        (torch._dynamo.utils, "_get_dynamo_config_for_logging", lambda: None),
    ]


_IS_ALLOWED, _GUARD_LENGTH = trace_rules.is_callable_allowed, GuardBuilder.SEQUENCE_LENGTH


def _held_op(module: Variable, tx: Any, name: str) -> Variable:
    """Older Dynamo takes a module's `self.op = Kernel.apply`, or `Tensor.abs`, for a method of its own."""
    held = vars(module.value).get(name)
    is_apply = isinstance(getattr(held, "__self__", None), torch.autograd.function.FunctionMeta)
    is_op = is_apply or isinstance(held, types.MethodDescriptorType)
    if is_op and module.source and not tx.output.side_effects.has_pending_mutation_of_attr(module, name):
        return VariableTracker.build(tx, held, AttrSource(module.source, name))
    return None


def _class_attribute(function: Variable, tx: Any, name: str) -> Variable:
    """Dynamo does not guard what it reads of a custom Function's class, or cannot read it."""
    value = getattr(function.fn_cls, name, _class_attribute)
    if inspect.isroutine(value) or not function.source:
        return None
    return VariableTracker.build(tx, value, AttrSource(function.source, name))


def _of_constants(function: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
    """`np.sqrt(2)` is a number too, and not a tensor on the CPU."""
    if isinstance(function.value, np.ufunc) and not kwargs and all(type(a) is ConstantVariable for a in args):
        found = function.value(*[arg.value for arg in args])
        return ConstantVariable.create(float(found)) if type(found) is np.float64 else None
    return None


def _warning_filter(kind: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
    """Dynamo skips `catch_warnings`, but stops at a subclass, such as the one in NVIDIA's StyleGANs."""
    is_filter = issubclass(kind.value, warnings.catch_warnings) and not (args or kwargs)
    return Translator(tx, kind).follow(contextlib.nullcontext) if is_filter else None


@functools.wraps(_GUARD_LENGTH)
def _guard_length(builder: Any, guard: Any) -> None:
    """`len` raises for e3nn's `Irrep`. A tuple cannot change, so its identity will do."""
    try:
        _GUARD_LENGTH(builder, guard)
    except NotImplementedError:
        builder.ID_MATCH(guard)
