"""What the rules share: questions about the calling context, precision, and argument spellings."""

import torch
from torch import Tensor

from purepen._torch.arrays import autocasts, widen
from purepen._torch.compat.private import is_wrapped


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
