"""torch's and Python's settings during a call. Each is put back afterwards, even after Ctrl-C."""

import contextlib
import gc
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TypeVar

import torch
from torch import nn
from torch.nn.attention import SDPBackend

from purepen._core.options import Function
from purepen._torch.arrays import autocast_dtype
from purepen._torch.compat import kernels, patches, private

T = TypeVar("T")
NO_CHANGE = contextlib.nullcontext()


def ensuring(fn: Callable[[], T], clean_up: Callable[[], object]) -> T:
    """`fn()`, and then `clean_up()`, which runs again if it is itself interrupted. `finally` would not."""
    try:
        result = fn()
        clean_up()
        return result
    except BaseException as error:
        try:
            if not isinstance(error, Exception):
                _close_half_entered_blocks(error.__traceback__)
            clean_up()
        except BaseException:
            clean_up()
            raise
        raise


class TorchSettings:
    """The settings as they are when a call begins."""

    def __init__(self) -> None:
        self._grad_enabled, self._caching = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
        self._outer_meet, self._listener = getattr(_local, "meet", None), patches.local.listener
        self._modes, self._transforms = private.function_modes(), private.count_transforms()
        self._kernel_modes = kernels.count_modes()
        self._threaded, self._finds_modules = private.is_multithreading_enabled(), False
        self._checkpoints: list[tuple[Function, Function]] = []

    def change(self) -> None:
        """Autocast's cache would outlive the call's graph, which a checkpoint around the call need not keep.

        Backward passes stay on this thread. An accelerator's thread would number the nodes that they record
        by a counter of its own, and the second pass would then run in an order that differs between ranks.
        """
        with _lock:
            _calls.add(self)
            if patches.APPLY_IS_NATIVE:
                patches.wrap_native_apply(wrapped=True)
            stop_compiling()
        _local.meet = patches.local.listener = None
        torch.set_autocast_cache_enabled(False)
        private.set_multithreading_enabled(False)
        while hooks := private.checkpoint_hooks():
            private.pop_saving_hooks()
            self._checkpoints.append(hooks)

    def find_modules(self, meet: Callable[[nn.Module], None] | None) -> None:
        """Have `meet` see each module that this thread calls from now on: a function may close over any."""
        _local.meet = meet
        if meet is None:
            return
        self._finds_modules = True
        if id(self) not in private.global_pre_hooks():
            private.global_pre_hooks()[id(self)] = _before_call
            warnings.filters.insert(0, _HOOK_WARNING)  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Put back what Dynamo's guards can see. The next pass that needs the global hook adds it again."""
        self._stop_finding_modules()
        try:
            torch.set_autocast_cache_enabled(self._caching)
            yield
        finally:
            torch.set_autocast_cache_enabled(False)

    def _stop_finding_modules(self) -> None:
        if self._finds_modules and id(self) in private.global_pre_hooks():
            if _HOOK_WARNING in warnings.filters:
                warnings.filters.remove(_HOOK_WARNING)  # type: ignore[attr-defined]
            private.global_pre_hooks().pop(id(self), None)

    def restore(self) -> None:
        self._stop_finding_modules()
        _local.meet, patches.local.listener = self._outer_meet, self._listener
        private.set_function_modes(self._modes)
        while kernels.count_modes() > self._kernel_modes:  # an interrupt left them open
            kernels.pop_mode(None)
        while private.count_transforms() > self._transforms:
            private.leave_transform()
        torch.set_autocast_cache_enabled(self._caching)
        private.set_multithreading_enabled(self._threaded)
        private.set_grad_enabled(self._grad_enabled)
        while self._checkpoints:
            private.push_saving_hooks(*self._checkpoints.pop())
        with _lock:
            _calls.discard(self)
            if patches.APPLY_IS_NATIVE:
                patches.wrap_native_apply(wrapped=bool(_calls))
            if _stances and not _calls and private.stance() is private.eager_stance():
                private.set_stance(_stances[0])


_calls: set[TorchSettings] = set()
"""The settings of the calls under way, on any thread."""
_stances: list[object] = []
"""The user's stance of `torch.compile`, while ours is in its place."""
_lock = threading.RLock()
_local = threading.local()


def stop_compiling() -> bool:
    """What `torch.compile` makes has no second derivative, so during calls compiled code runs as written.

    It says whether that was still to do. Dynamo takes seconds to load, so that is left to the user's code.
    """
    if "torch._dynamo" not in sys.modules:
        return False
    with _lock:
        if is_compiling := private.stance() is not private.eager_stance():
            _stances[:] = [private.stance()]
            private.set_stance(private.eager_stance())
    return is_compiling


_HOOK_WARNING = (
    "ignore",
    re.compile(r"Using `torch\.compile\(module\)` when there are global hooks"),
    UserWarning,
    None,
    0,
)


def _before_call(module: nn.Module, args: object) -> None:
    if not torch.compiler.is_dynamo_compiling() and (meet := getattr(_local, "meet", None)) is not None:
        meet(module)


def _close_half_entered_blocks(traceback: TracebackType | None) -> None:
    """A `@contextmanager` that was interrupted on its way in or out would otherwise finish much later."""
    while traceback is not None:
        if traceback.tb_frame.f_globals is vars(contextlib):
            generator = getattr(traceback.tb_frame.f_locals.get("self"), "gen", None)
            if generator is not None:
                generator.close()
        traceback = traceback.tb_next


def autocast_off(device: torch.device) -> AbstractContextManager[object]:
    """Backward passes take their dtypes from the forward pass, as they do in a training loop."""
    return _without_autocast(device.type) if autocast_dtype(device.type) else NO_CHANGE


@contextlib.contextmanager
def _without_autocast(kind: str) -> Iterator[None]:
    try:
        torch.set_autocast_enabled(kind, False)
        yield
    finally:
        torch.set_autocast_enabled(kind, True)


@contextlib.contextmanager
def collector_off() -> Iterator[None]:
    """Python's cycle collector, for every thread."""
    collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()


def attention_kernels() -> list[SDPBackend]:
    """The kernels that `scaled_dot_product_attention` may choose from just now."""
    allowed = {
        SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled(),
        SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled(),
    }
    return [kernel for kernel, is_allowed in allowed.items() if is_allowed]


def allows_tf32() -> bool:
    """Whether products may use TF32. Reading `allow_tf32` raises once `fp32_precision` has been set too."""
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
    return torch.backends.cuda.matmul.allow_tf32 if precision is None else precision == "tf32"
