"""What the rules share: questions about the calling context, precision, and argument spellings."""

import functools
import inspect

import torch
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Argument, autocasts, widen
from purepen._torch.compat.private import is_wrapped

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
    """Whether any tensor belongs to a `torch.func` transform."""
    return any(t is not None and is_wrapped(t) for t in tensors)


def batched(*tensors: Tensor | None) -> bool:
    """Whether any tensor has a hidden `vmap` axis."""
    return any(t is not None and torch.func.debug_unwrap(t).ndim != t.ndim for t in tensors)


def autocast_to_float32(x: Tensor) -> Tensor:
    """`x` as an op on autocast's float32 list receives it."""
    return widen(x) if autocasts(x) else x


def with_derivatives_of(surrogate: Tensor, value: Tensor) -> Tensor:
    """Exactly `value`, differentiated as if it were the finite `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())


def builtin(rewrite: Function) -> Function:
    """Adapt a rewrite to torch's C++ argument parser.

    That parser also takes NumPy's names for arguments, and `out=`. The names are translated; a call
    that still does not fit the rewrite's signature is left to torch.
    """
    names = frozenset(inspect.signature(rewrite).parameters)

    @functools.wraps(rewrite)
    def adapted(*args: Argument, **kwargs: Argument) -> Argument:
        if kwargs.pop("out", None) is not None:
            return NotImplemented
        kwargs = {k if k in names else _NUMPY_NAMES.get(k, k): v for k, v in kwargs.items()}
        return rewrite(*args, **kwargs) if names.issuperset(kwargs) else NotImplemented

    return adapted
