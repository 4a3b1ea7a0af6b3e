"""The arrays behind `params`, as one flat list."""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import set_current_trace, take_current_trace

from purepen._core.arrays import Tree
from purepen._core.frameworks import is_array, is_instance, is_jax_key, owner_of
from purepen._core.options import Function
from purepen._jax import arrays as xp


class Parameters:
    """`arrays` holds the floating-point and complex leaves of `params`; everything else is constant.

    Of a Flax NNX model those are its `nnx.Param`s. Each run gets a new model. Its *state* is a dict, by
    path, of its other variables and of any `nnx.Param` that a run has overwritten, as spectral norm does.
    """

    def __init__(self, critic_fn: Function, params: Tree, *, takes_params: bool = True) -> None:
        if not takes_params:
            if params is not None:
                raise TypeError("params must be None when critic_fn is an NNX model; pass the model alone.")
            critic_fn, params = _taking_params(critic_fn)
        self.critic_fn, self._given, self._graph = critic_fn, params, None
        self.state: dict[Tree, Tree] = {}
        self.is_nnx = _is_nnx(params)
        self.has_models = "flax.nnx" in sys.modules and bool(_models_in(params))
        if self.is_nnx:
            nnx = sys.modules["flax.nnx"]
            self._graph, params, self._rest = nnx.split(_copied(params), nnx.Param, ...)
            self._start = _variables(params) | _variables(self._rest)
            self.state = _variables(self._rest)
            self._changed: set[Tree] = set()
            with take_current_trace() as trace:
                self._trace = trace
        leaves, self._structure = jax.tree.flatten(params)
        if any(map(_is_ref, leaves)):
            raise TypeError(
                "params holds a jax.Ref, which has no gradient and would be written by each of purepen's "
                "passes. Pass its value, ref[...]; or make it a variable of one nnx.Module, and pass that."
            )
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
        """A name for each of `arrays`."""
        paths = [path for path, _ in jax.tree.leaves_with_path(self._tree(list(self._leaves), self.arrays))]
        names = (jax.tree_util.keystr(paths[slot], simple=True, separator=".") for slot in self._slots)
        return [name.removesuffix(".value") if self._graph else name or "params" for name in names]

    @property
    def has_keys(self) -> bool:
        return any(map(is_jax_key, jax.tree.leaves(self.state)))

    @property
    def has_refs(self) -> bool:
        """Whether a pass has changed a variable that the caller's own model keeps in a `jax.Ref`."""
        return any(_holds_ref(own) for path, own in _variables(self._given).items() if path in self._changed)

    def folded(self, state: Tree, number: Array) -> Tree:
        """`state`, with `number` folded into its random keys."""

        def fold(leaf: Array) -> Array:
            if not is_jax_key(leaf):
                return leaf
            if leaf.dtype == jnp.uint32 or not leaf.ndim:
                return jax.random.fold_in(leaf, number)
            return jax.vmap(fold)(leaf)

        return jax.tree.map(fold, state)

    def state_after(
        self, run: Callable[[Tree], object], arrays: Sequence[Array], state: Tree, *, advances: bool
    ) -> Tree:
        """The state after `run` has had the model. Models nested in a pytree have none that `advances`."""
        if not (self.is_nnx or advances):
            return state
        models = _models_in(tree := self.tree(arrays, state))
        before = [_variables(_copied(model)) for model in models]
        run(tree)
        changes = [_changes(_variables(model), old) for model, old in zip(models, before, strict=True)]
        if self.is_nnx:
            self._changed.update(changes[0])
            return state | changes[0]
        if any(changes):
            raise ValueError(
                "params holds an NNX model with state inside another pytree, where it cannot be updated. "
                "Make the models attributes of one nnx.Module, and pass that."
            )
        return state

    def current_state(self) -> Tree:
        """The state of the caller's own model, to which a `loss` or `extra` may have written."""
        now = _variables(_copied(self._given))
        self._changed.update(changes := _changes(now, self._start))
        return self.state | changes

    def update(self, state: Tree) -> None:
        """Write what has changed to the caller's own model, as if outside any trace that the call began."""
        if self.is_nnx and state and (changes := {p: v for p, v in state.items() if p in self._changed}):
            with set_current_trace(self._trace):
                _assign(self._given, changes)

    @contextlib.contextmanager
    def unchanged_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.is_nnx:
                self.update(_changes(self._start, _variables(self._given)))
            raise

    def buffers(self, state: Tree) -> Tree:
        """The state, as `nnx.update` takes it."""
        if not (self.is_nnx and state):
            return None
        nnx = sys.modules["flax.nnx"]
        return nnx.from_flat_state({p: v for p, v in state.items() if not isinstance(v, nnx.Param)})

    def gradient_tree(self, gradients: Sequence[Array], batch: tuple[int, ...] = ()) -> Tree:
        """The gradients with the structure of `params`: zeros for other arrays, and None for the rest."""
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
        model = sys.modules["flax.nnx"].merge(self._graph, params, self._rest, copy=True)
        if state is not self.state:
            _assign(model, state)
        return model

    def _tree(self, leaves: list[Tree], arrays: Sequence[Array]) -> Tree:
        for slot, array in zip(self._slots, arrays, strict=True):
            leaves[slot] = array
        return jax.tree.unflatten(self._structure, leaves)


def _taking_params(critic: Function) -> tuple[Function, Tree]:
    """An NNX model, or one whose method this is, becomes `params`."""
    if not _is_nnx(model := owner_of(critic)):
        return lambda _, *args, **kwargs: critic(*args, **kwargs), None
    return (operator.call if model is critic else critic.__func__), model  # type: ignore[attr-defined]


def _is_nnx(value: object) -> bool:
    return is_instance(value, "flax.nnx", "Module")


def _is_ref(value: object) -> bool:
    return isinstance(value, jax.Ref)


def _holds_ref(variable: Tree) -> bool:
    return any(map(_is_ref, jax.tree.leaves(variable)))


def _copied(model: Tree) -> Tree:
    """A copy of the model whose variables hold plain arrays. `nnx.clone` would share each `jax.Ref`."""
    nnx = sys.modules["flax.nnx"]
    graph, state = nnx.split(model)

    def plain(path: Tree, own: Tree) -> Tree:
        return own.copy(ref=False, hijax=False) if getattr(own, "hijax", False) or _holds_ref(own) else own

    return nnx.merge(graph, nnx.map_state(plain, state), copy=True)


def _variables(model: Tree) -> dict[Tree, Tree]:
    """The variables of a model or an `nnx.State`, by path."""
    nnx = sys.modules["flax.nnx"]
    return dict(nnx.to_flat_state(nnx.state(model) if _is_nnx(model) else model))


def _changes(new: dict[Tree, Tree], old: dict[Tree, Tree]) -> dict[Tree, Tree]:
    def arrays(variable: Tree) -> list[int]:
        return list(map(id, jax.tree.leaves(variable)))

    return {path: variable for path, variable in new.items() if arrays(variable) != arrays(old.get(path))}


def _assign(model: Tree, variables: dict[Tree, Tree]) -> None:
    nnx = sys.modules["flax.nnx"]
    refs = {path: own for path, own in _variables(model).items() if path in variables and _holds_ref(own)}
    for path, own in refs.items():
        own.get_raw_value()[...] = variables[path].get_raw_value()
    others = {path: variable for path, variable in variables.items() if path not in refs}
    nnx.update(model, nnx.from_flat_state(jax.tree.map(lambda array: array, others)))


def _models_in(tree: Tree) -> list[Tree]:
    return list(filter(_is_nnx, jax.tree.leaves(tree, is_leaf=_is_nnx)))


def _is_equinox(value: object) -> bool:
    return is_instance(value, "equinox", "Module")
