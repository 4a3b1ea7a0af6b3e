"""Which equations can give a few rows of their result from the same rows of their operands."""

import math
import re
from typing import Any, NamedTuple

from purepen._jax.jaxprs import Equation

_ELEMENTWISE = re.compile(
    "add|add_any|sub|mul|div|neg|max|min|exp2?|log|log1p|tanh|logistic|abs|sign|r?sqrt|(integer_)?pow|and|x?or"
    "|not|eq|ne|[lg][te]|select_n|clamp|is_finite|convert_element_type|stop_gradient|copy"
)
_REDUCTIONS = frozenset(("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"))


class Sliced(NamedTuple):
    """The axis to slice of each operand, or None to take it whole; and the parameter with the shape."""

    axes: list[int | None]
    shape_parameter: str | None = None


def sliced(equation: Equation, axis: int) -> Sliced | None:
    """How to compute part of its result along `axis`, or None if that is not known."""
    name, params = equation.primitive.name, equation.params
    if name == "iota":
        return Sliced([], "shape")
    if not equation.invars or len(equation.outvars) != 1:
        return None
    shapes = [getattr(operand.aval, "shape", ()) for operand in equation.invars]
    size, first = equation.outvars[0].aval.shape[axis], shapes[0]
    if _ELEMENTWISE.fullmatch(name):
        return Sliced([axis if shape and shape[axis] == size else None for shape in shapes])
    if name in _REDUCTIONS or name == "squeeze":
        return Sliced([_others(len(first), params["axes" if name in _REDUCTIONS else "dimensions"])[axis]])
    if name == "transpose":
        return Sliced([params["permutation"][axis]])
    if name == "broadcast_in_dim":
        places = params["broadcast_dimensions"]
        is_own = axis in places and first[places.index(axis)] == size
        return Sliced([places.index(axis) if is_own else None], "shape")
    if name == "reshape" and params["dimensions"] is None:
        before = math.prod(params["new_sizes"][:axis])
        same = [at for at, length in enumerate(first) if length == size and math.prod(first[:at]) == before]
        return Sliced([same[0]], "new_sizes") if same else None
    return Sliced(product_axes(params, shapes)[axis]) if name == "dot_general" else None


def product_axes(params: Any, shapes: list[tuple[int, ...]]) -> list[list[int | None]]:
    """The axis of each operand that each axis of a `dot_general`'s result comes from."""
    summed, batch = params["dimension_numbers"]
    left, right = (_others(len(shapes[side]), (*summed[side], *batch[side])) for side in (0, 1))
    shared: list[list[int | None]] = [[a, b] for a, b in zip(*batch, strict=True)]
    return shared + [[axis, None] for axis in left] + [[None, axis] for axis in right]


def _others(rank: int, axes: tuple[int, ...]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]
