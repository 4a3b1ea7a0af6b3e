"""What the rewrites share: questions about the calling context, precision, and argument spellings."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

Table = dict[Callable[..., Any], Callable[..., Any]]

HALF = (torch.float16, torch.bfloat16)

_NUMPY_NAMES = {
    "axis": "dim",
    "keepdims": "keepdim",
    "x": "input",
    "a": "input",
    "A": "input",
    "x1": "input",
    "x2": "other",
}


def transformed(*tensors: Tensor | None) -> bool:
    """Whether any tensor belongs to a ``torch.func`` transform."""
    return any(t is not None and torch.func.debug_unwrap(t, recurse=False) is not t for t in tensors)


def batched(*tensors: Tensor | None) -> bool:
    """Whether any tensor has a hidden ``vmap`` axis."""
    return any(t is not None and torch.func.debug_unwrap(t).ndim != t.ndim for t in tensors)


def autocasting(like: Tensor) -> bool:
    """Whether autocast is on for this tensor's device."""
    device = like.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def no_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """A context in which ops on this tensor's device keep their arguments' precision."""
    return torch.autocast(like.device.type, enabled=False) if autocasting(like) else nullcontext()


def widened(x: Tensor) -> Tensor:
    """``x`` in the precision that a fused kernel computes in."""
    return x.float() if x.dtype in HALF else x


def autocast_to_float32(x: Tensor) -> Tensor:
    """``x`` as an op on autocast's float32 list receives it."""
    return widened(x) if autocasting(x) else x


def with_derivatives_of(surrogate: Tensor, value: Tensor) -> Tensor:
    """Exactly ``value``, differentiated as if it were the finite ``surrogate``."""
    return value.detach() + (surrogate - surrogate.detach())


def reduced(losses: Tensor, reduction: str) -> Tensor:
    """Apply a loss function's ``reduction``."""
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def builtin(rewrite: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt a rewrite to torch's C++ argument parser.

    That parser also takes NumPy's names for arguments, and ``out=``. The names are translated; a call
    that still does not fit the rewrite's signature is left to torch.
    """
    names = frozenset(inspect.signature(rewrite).parameters)

    @functools.wraps(rewrite)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        if kwargs.pop("out", None) is not None:
            return NotImplemented
        kwargs = {k if k in names else _NUMPY_NAMES.get(k, k): v for k, v in kwargs.items()}
        return rewrite(*args, **kwargs) if names.issuperset(kwargs) else NotImplemented

    return adapted
