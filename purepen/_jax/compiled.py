"""`compile=True` for a JAX critic: trace at every call, so that nothing goes stale, but compile once."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from purepen._core.annealing import Annealing, form_of, with_numbers
from purepen._core.frameworks import is_jax_key
from purepen._core.objectives import Objective
from purepen._jax import arrays as xp
from purepen._jax.jaxprs import plain, without_constants

CACHE_SIZE = 32


def run(fn: Callable[..., Any], *args: Any) -> Any:
    if xp.is_staging():
        return fn(*args)
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    # What the critic closes over is an argument, so that new values are neither stale nor a new program.
    jaxpr = without_constants(traced.jaxpr)
    results = _compiled(_Program(jaxpr))(*traced.consts, *jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def annealed(objective: Objective, critic_fn: object) -> Objective:
    """The objective with an array for each of the kind's numbers that has changed, and would compile anew."""
    annealing = _annealing(getattr(critic_fn, "__code__", type(critic_fn).__qualname__), form_of(objective))
    return with_numbers(objective, annealing.numbers(objective.kind, jnp.asarray))


@functools.lru_cache(CACHE_SIZE)
def _annealing(code: object, form: Objective) -> Annealing:
    return Annealing()


class _Program:
    """A jaxpr that equals any other with the same text and the same numbers inside it."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr = jaxpr
        self._key = (str(jaxpr), *_embedded(jaxpr))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Program) and self._key == other._key


@functools.lru_cache(CACHE_SIZE)
def _compiled(program: _Program) -> Callable[..., Any]:
    return jax.jit(functools.partial(jax.core.eval_jaxpr, program.jaxpr, []))


def _embedded(item: Any) -> Iterator[object]:
    """What a jaxpr's text may abbreviate or leave out: its literals and its inner functions' constants."""
    if isinstance(item, Literal):
        yield np.asarray(item.val).tobytes()
    elif isinstance(item, ClosedJaxpr | Jaxpr):
        for const in getattr(item, "consts", ()):
            yield np.asarray(jax.random.key_data(const) if is_jax_key(const) else const).tobytes()
        jaxpr = plain(item)
        yield from _embedded([jaxpr.outvars, *([*eqn.invars, *eqn.params.values()] for eqn in jaxpr.eqns)])
    elif isinstance(item, list | tuple):
        for part in item:
            yield from _embedded(part)
