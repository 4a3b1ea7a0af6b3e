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

from purepen._torch.arrays import autocast_dtype
from purepen._torch.compat import patches, private

T = TypeVar("T")
NO_CHANGE = contextlib.nullcontext()


def ensuring(fn: Callable[[], T], clean_up: Callable[[], None]) -> T:
    """`fn()`, and then `clean_up()`, which runs again if it is itself interrupted. `finally` would not."""
    try:
        result = fn()
        clean_up()
        return result
    except BaseException:
        try:
            clean_up()
        except BaseException:
            clean_up()
            raise
        raise


def run_settled(fn: Callable[[], T]) -> T:
    """Call `fn` out of `inference_mode`, and without autocast's cache, which would outlive its graph.

    Its backward passes stay on this thread. An accelerator's thread would number the nodes that they record
    by a counter of its own, and the second pass would then run in an order that differs between ranks.
    """
    grad_enabled, caching = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    modes, transforms = private.function_modes(), private.count_transforms()
    threaded, call = private.is_multithreading_enabled(), object()

    def settled() -> T:
        _begin(call)
        torch.set_autocast_cache_enabled(False)
        torch.autograd.set_multithreading_enabled(False)
        try:
            if torch.is_inference_mode_enabled():
                with torch.inference_mode(False), torch.set_grad_enabled(False):
                    return fn()
            return fn()
        except BaseException as error:
            if not isinstance(error, Exception):
                _close_half_entered_blocks(error.__traceback__)
            raise

    def restore() -> None:
        private.set_function_modes(modes)
        private.leave_transforms(transforms)
        torch.set_autocast_cache_enabled(caching)
        torch.autograd.set_multithreading_enabled(threaded)
        torch.set_grad_enabled(grad_enabled)
        _end(call)

    return ensuring(settled, restore)


_calls: set[object] = set()
"""Those under way, on any thread."""
_stances: list[object] = []
"""The user's stance of `torch.compile`, while ours is in its place."""
_lock = threading.RLock()


def _begin(call: object) -> None:
    with _lock:
        _calls.add(call)
        patches.wrap_native_apply(wrapped=True)
        stop_compiling()


def stop_compiling() -> bool:
    """What `torch.compile` makes has no second derivative, so during calls compiled code runs as it is written.

    It says whether that was still to do. Dynamo takes seconds to load, so that is left to the user's code.
    """
    if "torch._dynamo" not in sys.modules:
        return False
    with _lock:
        if is_compiling := private.stance() is not private.eager_stance():
            _stances[:] = [private.stance()]
            private.set_stance(private.eager_stance())
    return is_compiling


def _end(call: object) -> None:
    with _lock:
        _calls.discard(call)
        patches.wrap_native_apply(wrapped=bool(_calls))
        if _stances and not _calls and private.stance() is private.eager_stance():
            private.set_stance(_stances[0])


_HOOK_WARNING = (
    "ignore",
    re.compile(r"Using `torch\.compile\(module\)` when there are global hooks"),
    UserWarning,
    None,
    0,
)


def finding_modules(fn: Callable[[], T]) -> T:
    """`fn()`, with a global hook by which a pass meets the modules that a function closes over."""
    handle, filters = torch.utils.hooks.RemovableHandle(hooks := private.global_pre_hooks()), warnings.filters

    def hooked() -> T:
        hooks[handle.id] = _before_call
        filters.insert(0, _HOOK_WARNING)  # type: ignore[attr-defined]
        return fn()

    def unhook() -> None:
        if handle.id in hooks and _HOOK_WARNING in filters:
            filters.remove(_HOOK_WARNING)  # type: ignore[attr-defined]
        hooks.pop(handle.id, None)

    return ensuring(hooked, unhook)


def _before_call(module: nn.Module, args: object) -> None:
    if (mode := patches.listener()) is not None:
        mode.before_call(module)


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
    """Those that `scaled_dot_product_attention` may choose from just now."""
    allowed = {
        SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled(),
        SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled(),
    }
    return [kernel for kernel, is_allowed in allowed.items() if is_allowed]
