"""Following a forward pass into custom autograd Functions, where autograd does not look."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from purepen._bridge.torch_to_jax import private, refusals
from purepen._bridge.torch_to_jax.tracker import Tracker
from purepen._core.attention import is_long
from purepen._core.errors import UnsupportedCritic
from purepen._torch.arrays import given
from purepen._torch.compat.private import in_transform, overriding_subclass, set_grad_enabled
from purepen._torch.forward.attention import attention

_CHECKPOINT = CheckpointFunction.forward.__code__
_NATIVE_FUNCTION = object()

_EXITS = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, Tensor.tolist}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_switching = threading.RLock()
"""Kernel switches are global, and two threads that overlapped would put back each other's."""


def custom_functions() -> list[type[torch.autograd.Function]]:
    """Every subclass of `autograd.Function` that has been defined."""
    found = torch.autograd.Function.__subclasses__()
    for function in found:
        found += function.__subclasses__()
    return found


def function_scope() -> object:
    """Identifies the call of the outermost custom Function whose forward is running, if any."""
    if torch.is_grad_enabled() or private.is_forward_grad_enabled() or torch.is_inference_mode_enabled():
        return None
    scope: object = _NATIVE_FUNCTION
    forwards = {getattr(function.forward, "__code__", None) for function in custom_functions()}
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _CHECKPOINT:
        if frame.f_code in forwards:
            scope = frame
        frame = frame.f_back
    return scope


def _called_by_checkpoint() -> bool:
    """Whether the `no_grad` being entered or left is the reentrant checkpoint's own."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != torch.no_grad.__module__:
        frame = frame.f_back
    while frame is not None and frame.f_globals.get("__name__") == torch.no_grad.__module__:
        frame = frame.f_back
    return frame is not None and frame.f_code is _CHECKPOINT


class FunctionWatch(TorchFunctionMode):
    """Watches the calls that never reach the dispatcher."""

    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self._tracker = tracker

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is set_grad_enabled:
            # A reentrant checkpoint stands for its body run with autograd on, in which `detach` and
            # `no_grad` keep their meaning. Function.apply restores both modes when it returns.
            if not private.is_forward_grad_enabled() and _called_by_checkpoint():
                private.set_forward_grad_enabled(True)
                return func(True)
        elif func in _EXITS and (scope := function_scope()) is not None:
            self._tracker.scope = scope
            if self._tracker.is_live(args[0]):
                raise UnsupportedCritic(refusals.left_torch(func.__name__))
        elif (subclass := overriding_subclass(types)) and getattr(func, "__name__", "") != "__get__":
            if any(type(arg) is subclass and arg.requires_grad and not is_lazy(arg) for arg in args):
                raise UnsupportedCritic(refusals.subclassed(subclass))
        elif func is F.group_norm and in_transform():  # where it fails on a channels-last input
            args = args[0].contiguous(), *args[1:]
        elif func in _RECURRENT:
            # cuDNN runs a whole stack as one op, with dropout masks that it does not return.
            with _switching:
                enabled = torch.backends.cudnn.enabled
                try:
                    torch.backends.cudnn.enabled = False
                    return func(*args, **(kwargs or {}))
                finally:
                    torch.backends.cudnn.enabled = enabled
        return func(*args, **(kwargs or {}))


class PlainAttention(TorchFunctionMode):
    """The fused kernels draw their dropout where no recording can see it, and `vmap` loops over them."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        query, key = (given(args, kwargs or {}, *place) for place in enumerate(("query", "key")))
        if (
            given(args, kwargs or {}, 4, "dropout_p")
            and not query.is_cpu
            and is_long(query.size(-2), key.size(-2))
        ):
            return attention(*args, **(kwargs or {}), fast=False)  # there, blocks draw other masks
        with _switching, sdpa_kernel(SDPBackend.MATH):
            return func(*args, **(kwargs or {}))
