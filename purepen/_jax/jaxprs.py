"""Walking a jaxpr."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
from jax.extend.core import Jaxpr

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
