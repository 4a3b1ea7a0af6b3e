"""Make what a function closes over into arguments, as `custom_vjp` needs."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array
from jax.extend.core import Jaxpr

from purepen._core.arrays import Tree
from purepen._jax import arrays as xp


class Opened(NamedTuple):
    """`fn(floats, others, *args)` is the function. Only `floats` can have a gradient."""

    fn: Callable[..., Tree]
    floats: list[Array]
    others: list[Array]
    jaxpr: Jaxpr


def opened(fn: Callable[..., Tree], *args: Tree) -> Opened:
    """`jax.closure_convert` would leave traced integers and keys behind, and cache by function."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    jaxpr, is_float = traced.jaxpr, list(map(xp.is_inexact, traced.consts))

    def plain(floats: list[Array], others: list[Array], *args: Tree) -> Tree:
        parts = iter(others), iter(floats)
        results = jax.core.eval_jaxpr(jaxpr, [next(parts[flag]) for flag in is_float], *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    floats = [const for const in traced.consts if xp.is_inexact(const)]
    return Opened(plain, floats, [const for const in traced.consts if not xp.is_inexact(const)], jaxpr)
