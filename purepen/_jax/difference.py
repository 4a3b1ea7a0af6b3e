"""`second_derivative="difference"`, as `purepen._core.difference` describes it, in JAX."""

import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr

from purepen._core.arrays import DType, Tree
from purepen._core.difference import shifted, warn_of_kink
from purepen._jax import arrays as xp
from purepen._jax import definition
from purepen._jax.closure import opened
from purepen._jax.jaxprs import Equation, equations

# Primitives, and functions of `jax.nn`. A bare maximum is no evidence: softmax and the norms take one.
_KINKS = re.compile(r"(leaky_)?relu6?|selu|hard_\w+|reduce_window_(max|min)")
_FULL_PRECISION = re.compile(r"HIGHEST|^FLOAT32|^F32_|^F64_|_X[369]$")


def input_gradient(critic: Callable[..., Tree], x: list[Array], *args: Tree) -> tuple[list[Array], Tree]:
    """`definition.input_gradient`, whose own derivative needs only the critic's first."""
    fn, floats, others, jaxpr = opened(lambda x: critic(x, *args), x)
    epsilon = _epsilon(jaxpr)

    @jax.custom_vjp
    def gradient(x: list[Array], floats: list[Array], others: list[Array]) -> list[Array]:
        return definition.input_gradient(functools.partial(fn, floats, others), x)[0]

    def forward(*inputs: Tree) -> Tree:
        g = gradient(*inputs)
        return g, (*inputs, g)

    def backward(kept: Tree, v: list[Array]) -> Tree:
        x, floats, others, g = kept
        *points, weight = shifted(xp, x, g, v, lambda point: gradient(point, floats, others), epsilon)

        def side(point: list[Array]) -> Tree:
            return definition.input_gradient(lambda both: fn(both[1], others, both[0]), (point, floats))[0]

        def difference(ahead: Array, behind: Array) -> Array:
            return ((xp.widen(ahead) - xp.widen(behind)) * weight).astype(ahead.dtype)

        return *jax.tree.map(difference, *map(side, points)), None

    gradient.defvjp(forward, backward)
    return gradient(x, floats, others), fn(floats, others, x)[1]


def warn_of_kinks(critic: Callable[..., Tree], *args: Tree) -> None:
    found = equations(jax.make_jaxpr(lambda: critic(*args))().jaxpr)
    names = (str(equation.params.get("name", equation.primitive.name)) for equation in found)
    if kink := next(filter(_KINKS.fullmatch, names), None):
        warn_of_kink(kink)


def _epsilon(jaxpr: Jaxpr) -> float:
    """Of the coarsest arithmetic in the critic."""
    made = [variable.aval for equation in equations(jaxpr) for variable in equation.outvars]
    dtypes = {aval.dtype for aval in made if aval.shape and jnp.issubdtype(aval.dtype, jnp.floating)}
    dtypes.update(map(_digits_of, filter(_is_float32_product, equations(jaxpr))))
    return max((float(jnp.finfo(dtype).eps) for dtype in dtypes), default=float(jnp.finfo(jnp.float32).eps))


def _is_float32_product(equation: Equation) -> bool:
    return "precision" in equation.params and equation.outvars[0].aval.dtype == jnp.float32


def _digits_of(product: Equation) -> DType:
    """A dtype with as many digits as it keeps of its operands. TF32, a GPU's default, has float16's."""
    precision = str(product.params["precision"] or jax.config.jax_default_matmul_precision).upper()  # type: ignore[attr-defined]
    if rounded := re.match(r"(BF16|F16|TF32)_\w+F(16|32)$", precision):  # an algorithm of one pass
        return jnp.bfloat16 if rounded[1] == "BF16" else jnp.float16
    is_full = jax.default_backend() == "cpu" or _FULL_PRECISION.search(precision)
    return jnp.float32 if is_full else jnp.float16
