"""Walking a jaxpr."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
from jax.extend.core import Jaxpr

from purepen._core import batch_norm

Equation: TypeAlias = Any
Variable: TypeAlias = Any
"""A variable of a jaxpr, or a literal."""


def inner_jaxprs(equation: Equation) -> list[Jaxpr]:
    found: list[Any] = jax.tree.leaves(list(equation.params.values()))
    return [getattr(item, "jaxpr", item) for item in found if hasattr(item, "eqns")]


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """At any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def has_batch_norm(jaxpr: Jaxpr) -> bool:
    sums = (
        e for e in equations(jaxpr) if e.primitive.name in ("reduce_sum", "psum") and 0 in e.params["axes"]
    )
    tracebacks = filter(None, (equation.source_info.traceback for equation in sums))
    return any(batch_norm.is_on_stack(traceback.raw_frames()[0]) for traceback in tracebacks)
