"""Which tensors an op overwrites."""

import torch
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Argument, Arguments, Keywords, given
from purepen._torch.compat import private
from purepen._torch.compat.private import pytree
from purepen._torch.restore.snapshot import Snapshot
from purepen._torch.rules.common import batched


def writes_first_operand(name: str) -> bool:
    if name in ("__int__", "__index__", "__iter__", "__invert__"):
        return False
    return name in ("__set__", "__setitem__") or (
        name[-1:] == "_" and (name[-2:] != "__" or name[:3] == "__i")
    )


def targets(writes_first: bool, args: Arguments, kwargs: Keywords) -> list[Tensor]:
    if writes_first or kwargs.get("inplace"):
        found = given(args, kwargs, 0, "tensor")
    elif kwargs.get("max_norm") is not None:  # an embedding's
        found = given(args, kwargs, 1, "weight")
    elif (found := kwargs.get("out")) is None:
        return []
    return [item for item in (found if type(found) in (list, tuple) else [found]) if isinstance(item, Tensor)]


def beneath_transforms(
    snapshot: Snapshot, func: Function, args: Arguments, kwargs: Keywords, written: list[Tensor]
) -> Argument:
    """Run an op on the plain tensors, since `torch.func` forbids writes to those from outside it.

    One that is differentiated, or differs between samples, is left for `torch.func` to run or refuse.
    """
    if any(tensor.requires_grad for tensor in snapshot.written()):
        raise RuntimeError("A trainable parameter cannot be overwritten inside torch.func.")
    operands = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
    if is_tracked or batched(*operands):
        return func(*args, **kwargs)
    plain, keywords = pytree.tree_map_only(Tensor, torch.func.debug_unwrap, (args, kwargs))
    with private.temporarily_clear_interpreter_stack(), torch.no_grad():
        result = func(*plain, **keywords)
    return next((tensor for tensor in written if torch.func.debug_unwrap(tensor) is result), result)
