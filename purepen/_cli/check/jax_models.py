"""Make purepen's `(critic_fn, params)` of a model from Flax or Equinox."""

import functools
import inspect

import jax
from jax import Array

from purepen._core.arrays import Tree
from purepen._core.frameworks import is_instance
from purepen._core.options import Function


def as_pair(
    model: Tree, x: Array, args: tuple[Array, ...], kwargs: dict[str, Array]
) -> tuple[Function, Tree]:
    """An Equinox module that takes a `key` has one for each sample added to `kwargs`."""
    if isinstance(model, tuple):
        return model
    if is_instance(model, "flax.nnx", "Module"):
        return _whole_batch, model
    if is_instance(model, "flax.linen", "Module"):
        return _linen(model, x, args, kwargs)
    if "key" in inspect.signature(model.__call__).parameters:
        kwargs.setdefault("key", jax.random.split(jax.random.key(0), len(x)))
    return _equinox(model, x, args, kwargs), model


def _whole_batch(model: Function, /, *args: Array, **kwargs: Array) -> Tree:
    return model(*args, **kwargs)


def _each_sample(model: Function, /, *args: Array, **kwargs: Array) -> Tree:
    return jax.vmap(model)(*args, **kwargs)


def _equinox(model: Function, x: Array, args: tuple[Array, ...], kwargs: dict[str, Array]) -> Function:
    """A critic function for an Equinox module, which by convention takes one sample, but may take a batch."""
    errors = []
    for critic_fn in (_each_sample, _whole_batch):
        try:
            jax.eval_shape(functools.partial(critic_fn, model), x, *args, **kwargs)
            return critic_fn
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _linen(
    module: Tree, x: Array, args: tuple[Array, ...], kwargs: dict[str, Array]
) -> tuple[Function, Tree]:
    """A random stream that is not given, such as dropout's, falls back on that of the parameters."""
    streams = {"params": jax.random.key(0)}
    state = dict(module.init(streams, x, *args, **kwargs))
    params = state.pop("params", {})

    def critic_fn(params: Tree, /, *args: Array, **kwargs: Array) -> Tree:
        variables = {"params": params, **state}
        return module.apply(variables, *args, **kwargs, rngs=streams, mutable=list(state))[0]

    return critic_fn, params
