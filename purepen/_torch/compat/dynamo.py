"""The private names of Dynamo and Inductor that `compile=True` uses. Importing this loads Dynamo."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar
from unittest import mock

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch import nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import trace_rules
from torch._dynamo.exc import RestartAnalysis as Restart
from torch._dynamo.exc import TorchDynamoException as Failure
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    AutogradFunctionVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    UnspecializedNNModuleVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._guards import TracingContext
from torch.fx import GraphModule

from purepen._core.options import Function
from purepen._torch.compat.private import BUFFERS, mask_is_left_aligned

__all__ = ["Failure", "Restart"]

T = TypeVar("T")
Variable: TypeAlias = Any
"""What Dynamo has in place of a Python value."""

forget: Callable[[types.CodeType], None] = torch._dynamo.eval_frame.remove_from_cache


def cached(function: Callable[..., T], *args: object) -> T:
    """By the code that Dynamo has for these arguments, or else as plain Python.

    This is `torch._dynamo.run`, but that obeys the stance, which a call has set to `force_eager`.
    """
    return _under(False, function, args)


def captured(
    function: Callable[..., T], args: Sequence[object], backend: Function, on_miss: Callable[[str], None]
) -> T:
    """Likewise `torch.compile(fullgraph=True)`. `on_miss` is told why each earlier capture did not serve."""
    context: Any = torch._dynamo.optimize(
        backend, nopython=True, guard_fail_fn=lambda failure: on_miss(failure.reason)
    )
    torch._dynamo.eval_frame.TorchPatcher.patch()
    return _under(context.callback, function, args)


def _under(callback: Any, function: Callable[..., T], args: Sequence[object]) -> T:
    before = set_eval_frame(callback)
    try:
        return function(*args)
    finally:
        set_eval_frame(before)


def configured(settings: dict[str, object]) -> contextlib.AbstractContextManager[object]:
    """With those of the settings that this torch has."""
    config = torch._dynamo.config
    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


def fake_mode() -> Any:
    """In a backend: the mode whose symbolic sizes Dynamo will guard."""
    return TracingContext.get().fake_mode


def accepting_real_tensors() -> contextlib.AbstractContextManager[object]:
    return mock.patch.object(fake_mode(), "allow_non_fake_inputs", True)


def has_side_effects() -> bool:
    """In a backend: whether the captured code changes any object that it did not make."""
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
    from torch._inductor import compile, list_options

    options = {name: value for name, value in options.items() if name in list_options()}
    return compile(graph, examples, options)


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

    @staticmethod
    def objects(args: Sequence[Variable]) -> dict[int, object]:
        """Those of `args` that cannot be a node's arguments, by position."""
        found = {}
        for position, arg in enumerate(args):
            try:
                arg.as_proxy()
            except NotImplementedError:
                found[position] = arg.value if hasattr(arg, "value") else arg.as_python_constant()
        return found


class Detours(Protocol):
    """Each gives what Dynamo is to take for the call's result, or None to leave the call to Dynamo."""

    def module(self, dynamo: Translator, module: nn.Module, args: Any, kwargs: Any) -> Variable: ...

    def function(
        self, dynamo: Translator, function: type[torch.autograd.Function], args: Any
    ) -> Variable: ...


@contextlib.contextmanager
def detoured(detours: Detours) -> Iterator[None]:
    """On this thread, Dynamo asks before it follows a custom Function, or a module that it did not make."""
    thread = threading.get_ident()
    call, apply = UnspecializedNNModuleVariable.call_function, AutogradFunctionVariable.call_apply

    def call_module(self: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
        is_ours = threading.get_ident() == thread and self.source is not None
        found = detours.module(Translator(tx, self), self.value, args, kwargs) if is_ours else None
        return call(self, tx, args, kwargs) if found is None else found

    def call_apply(self: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
        if threading.get_ident() != thread:
            return apply(self, tx, args, kwargs)
        return detours.function(Translator(tx, self), self.fn_cls, args)

    with (
        mock.patch.object(UnspecializedNNModuleVariable, "call_function", call_module),
        mock.patch.object(AutogradFunctionVariable, "call_apply", call_apply),
        mock.patch.object(trace_rules, "is_torch_inline_allowed", _may_follow),
        mock.patch.object(GuardBuilder, "SEQUENCE_LENGTH", _guard_length),
        mock.patch.object(UnspecializedNNModuleVariable, "var_getattr", _attribute, create=True),
        mock.patch.object(TorchInGraphFunctionVariable, "call_function", _call_op),
        # Torch 2.11 fails to write our settings to its metrics, and logs an error at each capture.
        mock.patch.object(
            torch._dynamo.utils, "_get_dynamo_config_for_logging", return_value=None, create=True
        ),
    ):
        yield


_MAY_FOLLOW, _GUARD_LENGTH = trace_rules.is_torch_inline_allowed, GuardBuilder.SEQUENCE_LENGTH
_ATTRIBUTE: Any = getattr(UnspecializedNNModuleVariable, "var_getattr", None)
_CALL_OP = TorchInGraphFunctionVariable.call_function


def _attribute(module: Variable, tx: Any, name: str) -> Variable:
    """Torch 2.8 takes a module's `self.op = Kernel.apply`, or `Tensor.abs`, for a method of its own."""
    held = vars(module.value).get(name)
    is_apply = isinstance(getattr(held, "__self__", None), torch.autograd.function.FunctionMeta)
    is_op = is_apply or isinstance(held, types.MethodDescriptorType)
    if is_op and module.source and not tx.output.side_effects.has_pending_mutation_of_attr(module, name):
        return VariableTracker.build(tx, held, AttrSource(module.source, name))
    return _ATTRIBUTE(module, tx, name)


def _call_op(op: Variable, tx: Any, args: Any, kwargs: Any) -> Variable:
    """Torch 2.8's `TransformerEncoder` reads its mask before it declines its fast path."""
    return (
        VariableTracker.build(tx, False)
        if op.value is mask_is_left_aligned
        else _CALL_OP(op, tx, args, kwargs)
    )


def _may_follow(filename: str) -> bool:
    """Into `checkpoint_sequential` too."""
    return _MAY_FOLLOW(filename) or Path(filename) == Path(torch.utils.checkpoint.__file__)


@functools.wraps(_GUARD_LENGTH)
def _guard_length(builder: Any, guard: Any) -> None:
    """`len` raises for e3nn's `Irrep`. A tuple cannot change, so its identity will do."""
    try:
        _GUARD_LENGTH(builder, guard)
    except NotImplementedError:
        builder.ID_MATCH(guard)
