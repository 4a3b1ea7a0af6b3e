"""The private torch names that only recording uses, with the reason. The replay uses none of JAX's."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

# A decomposition would import it in the middle of a recording, which on torch 2.8 fails and leaves it broken.
import torch._dynamo
from torch import Tensor

# An ATen overload has no public type.
from torch._ops import OpOverload

# The documented way to see every ATen op, though its module is private.
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["OpOverload", "TorchDispatchMode"]

# Forward-grad mode is off inside a custom Function's forward and on under `no_grad`, and nothing
# else tells the two apart.
is_forward_grad_enabled: Callable[[], bool] = torch._C._is_fwd_grad_enabled
set_forward_grad_enabled: Callable[[bool], None] = torch._C._set_fwd_grad_enabled


def schema(op: OpOverload) -> torch.FunctionSchema:
    """The only statement of an op's defaults and of the arguments it writes to."""
    return op._schema


def storage_key(tensor: Tensor) -> int:
    """Identifies a storage. Its address would not: empty storages share one, and resizing moves it."""
    return tensor.untyped_storage()._cdata


def view_root(tensor: Tensor) -> Tensor:
    """The tensor whose history autograd rewrites when this one is changed in place."""
    base = tensor._base
    return tensor if base is None else base


def is_composite(op: OpOverload) -> bool:
    """Whether torch itself defines the op by other ops, so that `op.decompose` works."""
    return op._can_decompose()


@cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    """The core-ATen decompositions. The public table in `torch.export` takes a second to build."""
    return torch._decomp._core_aten_decompositions_post_autograd()
