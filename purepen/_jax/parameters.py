"""The arrays behind `params`, as one flat list."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from purepen._frameworks import is_array, is_instance
from purepen._jax import arrays as xp


class Parameters:
    """`arrays` holds the floating-point and complex leaves of `params`; everything else is constant.

    Of a Flax NNX model those are its `nnx.Param`s. The rest is `state`, and each run gets a new model.
    """

    def __init__(self, critic_fn: Any, params: Any) -> None:
        if _is_nnx(critic_fn):
            if params is not None:
                raise TypeError("params must be None when critic_fn is an NNX model; pass the model alone.")
            critic_fn, params = lambda model, *args, **kwargs: model(*args, **kwargs), critic_fn
        self._critic_fn, self._graph, self.state = critic_fn, None, None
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

    def bind(self, arrays: Sequence[Array], state: Any) -> Callable[..., Any]:
        """The critic as a function of the data alone."""
        return lambda *args, **kwargs: self._critic_fn(self.tree(arrays, state), *args, **kwargs)

    def state_after(
        self, arrays: Sequence[Array], state: Any, run: Callable[[Callable[..., Any]], object]
    ) -> Any:
        """An NNX model's state once `run` has been given the critic."""
        model = self.tree([xp.constant(array) for array in arrays], state)
        run(lambda *args, **kwargs: self._critic_fn(model, *args, **kwargs))
        nnx = sys.modules["flax.nnx"]
        return nnx.split(model, nnx.Param, ...)[2]

    def gradient_tree(self, gradients: Sequence[Array], batch: tuple[int, ...] = ()) -> Any:
        """With the structure of `params`: zeros for other arrays, None for what is not a number array."""
        leaves = [
            jnp.zeros((*batch, *leaf.shape), leaf.dtype)
            if is_array(leaf) and not xp.is_inexact(leaf)
            else None
            for leaf in self._leaves
        ]
        return self._tree(leaves, gradients)

    def tree(self, arrays: Sequence[Array], state: Any) -> Any:
        params = self._tree(list(self._leaves), arrays)
        if self._graph is None:
            return params
        return sys.modules["flax.nnx"].merge(self._graph, params, state, copy=True)

    def _tree(self, leaves: list[Any], arrays: Sequence[Array]) -> Any:
        for slot, array in zip(self._slots, arrays, strict=True):
            leaves[slot] = array
        return jax.tree.unflatten(self._structure, leaves)


def _is_nnx(value: object) -> bool:
    return is_instance(value, "flax.nnx", "Module")


def _is_equinox(value: object) -> bool:
    return is_instance(value, "equinox", "Module")
