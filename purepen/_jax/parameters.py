"""The arrays behind `params`, as one flat list."""

import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from purepen._core.arrays import Tree
from purepen._core.frameworks import is_array, is_instance, is_jax_key
from purepen._core.options import Function
from purepen._jax import arrays as xp


class Parameters:
    """`arrays` holds the floating-point and complex leaves of `params`; everything else is constant.

    Of a Flax NNX model those are its `nnx.Param`s. The rest is `state`, and each run gets a new model.
    """

    def __init__(self, critic_fn: Function, params: Tree) -> None:
        if _is_nnx(critic_fn):
            if params is not None:
                raise TypeError("params must be None when critic_fn is an NNX model; pass the model alone.")
            critic_fn, params = lambda model, *args, **kwargs: model(*args, **kwargs), critic_fn
        self.critic_fn, self._given, self._graph, self.state = critic_fn, params, None, None
        if _is_nnx(params):
            nnx = sys.modules["flax.nnx"]
            self._graph, params, self.state = nnx.split(params, nnx.Param, ...)
        leaves, self._structure = jax.tree.flatten(params)
        self._leaves = [xp.convert("params", leaf, None) if is_array(leaf) else leaf for leaf in leaves]
        # Equinox keeps settings, such as a dropout rate, as Python floats among the leaves.
        numbers = not any(map(_is_equinox, jax.tree.leaves(params, is_leaf=_is_equinox)))
        self._slots = [
            slot
            for slot, leaf in enumerate(self._leaves)
            if xp.is_inexact(leaf) or (numbers and isinstance(leaf, float | complex))
        ]
        self.arrays = [self._leaves[slot] for slot in self._slots]

    def names(self) -> list[str]:
        """Of `arrays`."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self._tree(list(self._leaves), self.arrays))]
        names = (jax.tree_util.keystr(paths[slot], simple=True, separator=".") for slot in self._slots)
        return [name.removesuffix(".value") if self._graph else name or "params" for name in names]

    @property
    def has_keys(self) -> bool:
        return any(map(is_jax_key, jax.tree.leaves(self.state)))

    def folded(self, state: Tree, number: Array) -> Tree:
        """`state`, with `number` folded into its random keys."""

        def fold(leaf: Array) -> Array:
            if not is_jax_key(leaf):
                return leaf
            if leaf.dtype == jnp.uint32 or not leaf.ndim:
                return jax.random.fold_in(leaf, number)
            return jax.vmap(fold)(leaf)

        return jax.tree.map(fold, state)

    def update(self, state: Tree) -> None:
        nnx = sys.modules.get("flax.nnx")
        if nnx and self._graph is not None:
            nnx.update(self._given, state)
        elif nnx and any(nnx.split(part, nnx.Param, ...)[2] for part in _models_in(self._given)):
            raise ValueError(
                "update_state follows one NNX model, but params holds some with state inside another pytree. "
                "Make them attributes of one nnx.Module, and pass that."
            )

    def state_of(self, model: object) -> Tree:
        nnx = sys.modules["flax.nnx"]
        return nnx.split(model, nnx.Param, ...)[2]

    def gradient_tree(self, gradients: Sequence[Array], batch: tuple[int, ...] = ()) -> Tree:
        """With the structure of `params`: zeros for other arrays, None for what is not a number array."""
        leaves = [
            jnp.zeros((*batch, *leaf.shape), leaf.dtype)
            if is_array(leaf) and not xp.is_inexact(leaf)
            else None
            for leaf in self._leaves
        ]
        return self._tree(leaves, gradients)

    def tree(self, arrays: Sequence[Array], state: Tree) -> Tree:
        params = self._tree(list(self._leaves), arrays)
        if self._graph is None:
            return params
        return sys.modules["flax.nnx"].merge(self._graph, params, state, copy=True)

    def _tree(self, leaves: list[Tree], arrays: Sequence[Array]) -> Tree:
        for slot, array in zip(self._slots, arrays, strict=True):
            leaves[slot] = array
        return jax.tree.unflatten(self._structure, leaves)


def _is_nnx(value: object) -> bool:
    return is_instance(value, "flax.nnx", "Module")


def _models_in(tree: Tree) -> list[Tree]:
    return list(filter(_is_nnx, jax.tree.leaves(tree, is_leaf=_is_nnx)))


def _is_equinox(value: object) -> bool:
    return is_instance(value, "equinox", "Module")
