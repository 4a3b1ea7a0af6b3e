"""A jaxpr as a graph of values, with its inner jitted functions inlined."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.extend.core import Jaxpr, Literal

from purepen._jax.jaxprs import Equation, Variable


@dataclasses.dataclass(eq=False)
class Node:
    """Result `number` of an equation, or an input. `results` are all of the equation's, once known."""

    equation: Equation = None
    operands: Sequence["Node"] = ()
    number: int = 0
    results: list[Array] = dataclasses.field(default_factory=list)

    @property
    def aval(self) -> jax.core.ShapedArray:
        aval: jax.core.ShapedArray = self.equation.outvars[self.number].aval
        return aval

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def value(self) -> Array:
        return self.results[self.number]


def given(values: Sequence[Array]) -> list[Node]:
    return [Node(results=[value]) for value in values]


def nodes(
    jaxpr: Jaxpr, inputs: list[Node], order: list[Node], inlines: Callable[[Jaxpr], bool]
) -> list[Node]:
    """The nodes of the jaxpr's results. Each equation's are added to `order`."""
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

    def node_of(variable: Variable) -> Node:
        return Node(results=[variable.val]) if isinstance(variable, Literal) else known[variable]

    for equation in jaxpr.eqns:
        operands, shared = list(map(node_of, equation.invars)), list[Array]()
        if equation.primitive.name == "jit" and inlines((closed := equation.params["jaxpr"]).jaxpr):
            made = nodes(closed.jaxpr, [*given(closed.consts), *operands], order, inlines)
        else:
            made = [Node(equation, operands, number, shared) for number in range(len(equation.outvars) or 1)]
            order += made
        known.update(zip(equation.outvars, made, strict=False))
    return list(map(node_of, jaxpr.outvars))
