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
    """A product with a long softmax, as a function of `inputs`, which are no larger than they must be.

    Where an explicit mesh shards the queries, each block takes `_size` of them from every shard.
    """

    def __init__(self, product: Node, axis: int, share: float) -> None:
        self._product, self._axis, self._length = product, axis, product.shape[axis]
        self._steps: dict[tuple[Node, int], list[tuple[Node, int | None]]] = {}
        self._names: set[str] = set()
        self._inputs: dict[Node, None] = {}
        self._follow(product, axis)
        parts = {(node, at): node.aval.sharding.shard_shape(node.shape) for node, at in self._steps}
        self._shards = math.lcm(*(self._length // max(1, shape[at]) for (_, at), shape in parts.items()))
        largest = max(math.prod(shape) * node.aval.dtype.itemsize for (node, _), shape in parts.items())
        allowed = share * (sizes.BYTES_ON_CPU if jax.default_backend() == "cpu" else sizes.BYTES)
        self._size = max(sizes.BLOCK, int(self._length // self._shards * allowed / max(1, largest)))

    @staticmethod
    def at(node: Node, share: float) -> "Blocked | None":
        """The product at this node, if its matrix exceeds a block, which has a `share` of the bytes."""
        if node.equation.primitive.name != "dot_general":
            return None
        shapes = [operand.aval.shape for operand in node.equation.invars]
        keys = math.prod(shapes[0][axis] for axis in node.equation.params["dimension_numbers"][0][0])
        for axis, sources in enumerate(product_axes(node.equation.params, shapes)):
            if None in sources and sizes.is_long(node.shape[axis], keys):
                blocked = Blocked(node, axis, share)
                if {"exp", "reduce_sum", "dot_general"} <= blocked._names:
                    return blocked if blocked._size * blocked._shards < blocked._length else None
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
        size, axis = self._size, self._axis
        count, spare = divmod(self._length // self._shards, size)

        def rows(size: int, start: Array | int) -> Array:
            return checkpointed_twice(functools.partial(self._rows, size))(start, values)

        blocks = jax.lax.map(functools.partial(rows, size), jnp.arange(count) * size)
        whole = jax.lax.collapse(jnp.moveaxis(blocks, 0, axis + 1), axis + 1, axis + 3)
        whole = jnp.concatenate([whole, rows(spare, count * size)], axis + 1) if spare else whole
        return [jax.lax.collapse(whole, axis, axis + 2)]

    def _rows(self, size: int, start: Array, values: Sequence[Array]) -> Array:
        """One block of the product, with its rows as (shard, row in the shard)."""
        given, made = dict(zip(self._inputs, values, strict=True)), dict[tuple[Node, int | None], Array]()

        def block_of(whole: Array, axis: int) -> Array:
            part = jax.lax.dynamic_slice_in_dim(self._by_shard(whole, axis), start, size, axis + 1)
            return jax.lax.collapse(part, axis, axis + 2)

        def rows_of(node: Node, axis: int | None) -> Array:
            if (node, axis) in made:
                return made[node, axis]
            return given[node] if axis is None else block_of(given[node], axis)

        for (node, axis), operands in self._steps.items():
            equation, how = node.equation, sliced(node.equation, axis)
            shape = (*node.shape[:axis], self._shards * size, *node.shape[axis + 1 :])
            params = {
                **equation.params,
                **({how.shape_parameter: shape} if how and how.shape_parameter else {}),
            }
            result = equation.primitive.bind(*(rows_of(*operand) for operand in operands), **params)
            if equation.primitive.name == "iota" and params["dimension"] == axis:
                skipped = self._length // self._shards - size
                result += result // size * skipped + jnp.asarray(start, result.dtype)
            made[node, axis] = result
        return self._by_shard(made[self._product, self._axis], self._axis)

    def _by_shard(self, array: Array, axis: int) -> Array:
        return array.reshape(*array.shape[:axis], self._shards, -1, *array.shape[axis + 1 :])


def checkpointed_twice(fn: Callable[..., Array]) -> Callable[..., Array]:
    """Checkpoint `fn` for two derivatives. Each uses up one `jax.checkpoint`."""
    return jax.checkpoint(jax.checkpoint(fn))


def is_long_softmax(equation: Equation) -> bool:
    return equation.primitive.name == "exp" and _is_matrix(equation.outvars[0])


def holds_a_matrix(jaxpr: Jaxpr) -> bool:
    return any(_is_matrix(made) for equation in equations(jaxpr) for made in equation.outvars)


def _is_matrix(variable: Variable) -> bool:
    *_, second, first = sorted((1, 1, *getattr(variable.aval, "shape", ())))
    return sizes.is_long(first, second)
