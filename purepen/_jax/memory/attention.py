"""Find each product of a long softmax with its values, and compute it by blocks of queries.

The critic's own equations are run, on a few rows at a time, so masks, biases, dropout and precision are as it
wrote them, whichever library that was with.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr

from purepen._core import attention as sizes
from purepen._jax.jaxprs import Equation, Variable, equations
from purepen._jax.memory.nodes import Node
from purepen._jax.memory.rows import product_axes, sliced


class Blocked:
    """A product with a long softmax, as a function of `inputs`, which are no larger than they must be."""

    def __init__(self, product: Node, axis: int) -> None:
        self._product, self._axis, self._length = product, axis, product.shape[axis]
        self._steps: dict[tuple[Node, int], list[tuple[Node, int | None]]] = {}
        self._names: set[str] = set()
        self._inputs: dict[Node, None] = {}

    @staticmethod
    def at(node: Node) -> "Blocked | None":
        if node.equation.primitive.name != "dot_general":
            return None
        shapes = [operand.aval.shape for operand in node.equation.invars]
        keys = math.prod(shapes[0][axis] for axis in node.equation.params["dimension_numbers"][0][0])
        for axis, sources in enumerate(product_axes(node.equation.params, shapes)):
            if None in sources and sizes.is_long(node.shape[axis], keys):
                blocked = Blocked(node, axis)
                blocked._follow(node, axis)
                if {"exp", "reduce_sum", "dot_general"} <= blocked._names:
                    return blocked
        return None

    @property
    def inputs(self) -> list[Node]:
        return list(self._inputs)

    def _follow(self, node: Node, axis: int | None) -> None:
        """Back through whatever keeps rows apart, as far as the product of queries and keys."""
        if axis is not None and (node, axis) in self._steps:
            return
        if axis is None or node.equation is None or (how := sliced(node.equation, axis)) is None:
            self._inputs[node] = None
            return
        operands, name = list(zip(node.operands, how.axes, strict=True)), node.equation.primitive.name
        for operand, its_axis in operands:
            if name == "dot_general" and node is not self._product:
                self._inputs[operand] = None
            else:
                self._follow(operand, its_axis)
        self._steps[node, axis] = operands
        if node is not self._product:
            self._names.add(name)

    def __call__(self, *values: Array) -> list[Array]:
        size, axis = min(sizes.BLOCK, self._length), self._axis
        count, spare = divmod(self._length, size)

        def rows(size: int, start: Array | int) -> Array:
            return checkpointed_twice(functools.partial(self._rows, size))(start, values)

        blocks = jax.lax.map(functools.partial(rows, size), jnp.arange(count) * size)
        whole = jax.lax.collapse(jnp.moveaxis(blocks, 0, axis), axis, axis + 2)
        return [jnp.concatenate([whole, rows(spare, count * size)], axis) if spare else whole]

    def _rows(self, size: int, start: Array, values: Sequence[Array]) -> Array:
        given, made = dict(zip(self._inputs, values, strict=True)), dict[tuple[Node, int | None], Array]()

        def rows_of(node: Node, axis: int | None) -> Array:
            if (node, axis) in made:
                return made[node, axis]
            return (
                given[node] if axis is None else jax.lax.dynamic_slice_in_dim(given[node], start, size, axis)
            )

        for (node, axis), operands in self._steps.items():
            equation, how = node.equation, sliced(node.equation, axis)
            shape = (*node.shape[:axis], size, *node.shape[axis + 1 :])
            params = {
                **equation.params,
                **({how.shape_parameter: shape} if how and how.shape_parameter else {}),
            }
            result = equation.primitive.bind(*(rows_of(*operand) for operand in operands), **params)
            counts_rows = equation.primitive.name == "iota" and params["dimension"] == axis
            made[node, axis] = result + jnp.asarray(start, result.dtype) if counts_rows else result
        return made[self._product, self._axis]


def checkpointed_twice(fn: Callable[..., Array]) -> Callable[..., Array]:
    """Each derivative uses up one `jax.checkpoint`, and the next would keep the activations."""
    return jax.checkpoint(jax.checkpoint(fn))


def is_long_softmax(equation: Equation) -> bool:
    return equation.primitive.name == "exp" and _is_matrix(equation.outvars[0])


def holds_a_matrix(jaxpr: Jaxpr) -> bool:
    return any(_is_matrix(made) for equation in equations(jaxpr) for made in equation.outvars)


def _is_matrix(variable: Variable) -> bool:
    *_, second, first = sorted((1, 1, *getattr(variable.aval, "shape", ())))
    return sizes.is_long(first, second)
