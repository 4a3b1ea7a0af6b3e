"""The thread's torch settings during a call. Each is put back afterwards."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from purepen._torch import private

T = TypeVar("T")
NO_CHANGE = contextlib.nullcontext()


def autocast_off(device: torch.device) -> AbstractContextManager[Any]:
    """Backward passes take their dtypes from the forward pass, as they do in a training loop."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return NO_CHANGE


def run_settled(fn: Callable[..., T], *args: Any) -> T:
    """Call `fn` out of `inference_mode`, with autocast's cache off, which would keep our stand-ins alive."""
    grad_enabled, caching = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.set_grad_enabled(False):
                return fn(*args)
        return fn(*args)
    finally:
        torch.set_autocast_cache_enabled(caching)
        torch.set_grad_enabled(grad_enabled)


def compiled_code_off() -> AbstractContextManager[Any]:
    """What `torch.compile` makes has no second derivative, so compiled modules run as written."""
    return torch.compiler.set_stance("force_eager") if private.dynamo_is_loaded() else NO_CHANGE
