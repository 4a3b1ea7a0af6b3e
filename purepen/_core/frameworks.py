"""Tell torch's things from JAX's without importing either.

A framework that is not in `sys.modules` cannot have made any of the caller's objects.
"""

import contextlib
import sys
import types
from collections.abc import Iterable
from typing import Literal

import numpy as np

from purepen._core.arrays import Array, Tree

Framework = Literal["torch", "jax"]
_DEEPEST = 100
"""The most levels that a pytree may have. Both frameworks flatten one by recursion."""


def is_instance(value: object, module: str, name: str) -> bool:
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(value, cls)


def is_array(value: object) -> bool:
    return (
        is_instance(value, "torch", "Tensor")
        or is_instance(value, "jax", "Array")
        or isinstance(value, np.ndarray | np.generic)
    )


def is_module(value: object) -> bool:
    """Whether `value` is a model that holds its own parameters and is called on a batch."""
    return is_instance(value, "torch.nn", "Module") or is_instance(value, "flax.nnx", "Module")


def owner_of(function: object) -> object:
    """A method's object. Anything else is its own."""
    return function.__self__ if isinstance(function, types.MethodType) else function


def is_jax_key(value: Array) -> bool:
    """Whether `value` is an array of typed keys, or one raw key as `jax.random.PRNGKey` makes them."""
    return is_instance(value, "jax", "Array") and (
        str(value.dtype).startswith("key<") or (value.dtype == np.uint32 and value.shape == (2,))
    )


def framework_of(tree: Tree) -> Framework | None:
    """The framework of the first tensor, array or module in `tree`."""
    if tree is None:
        return None
    if is_instance(tree, "torch", "Tensor") or is_instance(tree, "torch.nn", "Module"):
        return "torch"
    if is_instance(tree, "jax", "Array") or is_instance(tree, "flax.nnx", "Module"):
        return "jax"
    return next(filter(None, map(framework_of, _children(tree))), None)


def check_depth(name: str, tree: Tree) -> None:
    if hasattr(type(tree), "shape"):
        return
    level = [tree]
    with contextlib.suppress(RecursionError):  # in a registered container
        for _ in range(_DEEPEST):
            nodes = {id(node): node for node in level if not (is_array(node) or is_module(node))}
            if not (level := [child for node in nodes.values() for child in _children(node)]):
                return
    raise too_deep(name)


def too_deep(name: str) -> ValueError:
    return ValueError(
        f"{name} must be a pytree of at most {_DEEPEST} levels, but it contains itself or is nested deeper. "
        "Flatten it, or let critic_fn close over what is not data."
    )


def _children(tree: Tree) -> Iterable[Tree]:
    if isinstance(tree, dict):
        return tree.values()
    if isinstance(tree, tuple | list):
        return tree
    if (jax := sys.modules.get("jax.tree_util")) and jax.is_tree_node(type(tree)):
        return jax.tree_leaves(tree)
    torch = sys.modules.get("torch.utils._pytree")
    return [leaf for leaf in torch.tree_leaves(tree) if leaf is not tree] if torch else ()


def describe(value: Array) -> str:
    """A short account of a value, for an error message."""
    if is_array(value):
        return f"an array of shape {tuple(value.shape)} and dtype {value.dtype}"
    if value is None or isinstance(value, str | int | float | complex):
        return repr(value)
    return f"a {type(value).__name__}"
