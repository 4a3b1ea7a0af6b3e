"""Two of torch's pytree functions, which on an op's plain arguments would take longer than a small op."""

from types import NoneType, UnionType

import torch
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Argument
from purepen._torch.compat.private import pytree

ATOMS = frozenset((int, float, bool, str, NoneType, slice, torch.dtype, torch.device, torch.Size))


def mapped(kind: type | UnionType, fn: Function, tree: Argument) -> Argument:
    """`tree`, with `fn` applied to its leaves of that `kind`."""
    if type(tree) is dict:
        return dict(zip(tree, mapped(kind, fn, list(tree.values())), strict=True)) if tree else {}
    if type(tree) is not tuple and type(tree) is not list:
        return pytree.tree_map(lambda leaf: fn(leaf) if isinstance(leaf, kind) else leaf, tree)
    items = [v if type(v) in ATOMS else fn(v) if isinstance(v, kind) else mapped(kind, fn, v) for v in tree]
    return items if type(tree) is list else tuple(items)


def leaves(tree: Argument) -> list[Argument]:
    if type(tree) is not tuple and type(tree) is not list and type(tree) is not dict:
        return [tree] if isinstance(tree, Tensor) or type(tree) in ATOMS else pytree.tree_leaves(tree)
    found: list[Argument] = []
    for item in tree.values() if type(tree) is dict else tree:
        found += (item,) if type(item) in ATOMS or isinstance(item, Tensor) else leaves(item)
    return found


def tensors(tree: Argument) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]
