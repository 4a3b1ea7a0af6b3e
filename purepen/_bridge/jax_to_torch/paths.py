"""Follow what is differentiated through a jaxpr, so that faults are raised while JAX is still tracing."""

import functools
import operator
from collections.abc import Sequence

from jax.extend.core import Jaxpr, Literal

from purepen._bridge.jax_to_torch import control, marks
from purepen._bridge.jax_to_torch.translations import translation_of
from purepen._core.errors import UnsupportedCritic, no_path
from purepen._jax.jaxprs import Equation, Variable, inner_jaxprs, is_inexact, user_line

_FLAT = ("stop_gradient", "sign", "floor", "ceil", "round", "zeros_like")
Sources = int
"""Bit n says that a value depends on the nth open `marks.TRACK`."""


def check(jaxpr: Jaxpr) -> None:
    """Raise if torch would have to differentiate a primitive that has no translation."""
    _follow(jaxpr, [0] * len(jaxpr.invars), 0, ())


def dependent(jaxpr: Jaxpr, inputs: Sequence[bool]) -> list[bool]:
    """Which results have a derivative by these inputs."""
    return list(map(bool, _follow(jaxpr, list(map(int, inputs)), 1, ())))


def _follow(
    jaxpr: Jaxpr, inputs: Sequence[Sources], depth: int, outer: tuple[Equation, ...]
) -> list[Sources]:
    known: dict[Variable, Sources] = dict(zip(jaxpr.invars, inputs, strict=True))

    def sources(variable: Variable) -> Sources:
        if isinstance(variable, Literal) or not is_inexact(variable):
            return 0
        return known.get(variable, 0) % (1 << depth)

    for equation in jaxpr.eqns:
        operands = list(map(sources, equation.invars))
        if equation.primitive is marks.TRACK:
            results = [found | 1 << depth for found in operands]
            depth += 1
        elif equation.primitive is marks.GRADIENT:
            depth -= 1
            if equation.params["needs_path"] and not operands[0] >> depth:
                raise no_path()
            results = [_union(operands) % (1 << depth)] * len(equation.outvars)
        elif equation.primitive.name in control.PRIMITIVES:
            results = _through_bodies(equation, operands, depth, (equation, *outer))
        else:
            found = 0 if equation.primitive.name in _FLAT else _union(operands)
            if found and any(map(is_inexact, equation.outvars)) and not translation_of(equation):
                raise _untranslated(equation, outer)
            results = [found] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(sources, jaxpr.outvars))


def _through_bodies(
    equation: Equation, operands: list[Sources], depth: int, outer: tuple[Equation, ...]
) -> list[Sources]:
    follow = functools.partial(_follow, depth=depth, outer=outer)
    if equation.primitive.name == "cond":
        by_branch = [follow(branch, operands[1:]) for branch in inner_jaxprs(equation)]
        return list(map(_union, zip(*by_branch, strict=True)))
    body, skipped, carried = control.body_of(equation)
    inputs = operands[skipped:]
    while True:
        results, before = follow(body, inputs), inputs[carried]
        inputs[carried] = after = list(map(operator.or_, before, results))
        if after == before:
            return [*after, *results[len(after) :]]


def _union(sources: Sequence[Sources]) -> Sources:
    return functools.reduce(operator.or_, sources, 0)


def _untranslated(equation: Equation, outer: Sequence[Equation]) -> UnsupportedCritic:
    line = next(filter(None, map(user_line, (equation, *outer))), "an unknown line")
    return UnsupportedCritic(
        f"The critic uses JAX's {equation.primitive.name} ({line}), which has no torch translation. Write "
        'that step with other operations, or use backend="jax".'
    )
