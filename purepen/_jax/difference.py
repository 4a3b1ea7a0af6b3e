"""`second_derivative="difference"` in JAX: for each custom rule that has only one derivative."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr

from purepen._core import difference
from purepen._core.arrays import Tree
from purepen._core.errors import UnsupportedCritic
from purepen._jax import arrays as xp
from purepen._jax import jaxprs
from purepen._jax.jaxprs import Equation, equations

_Reader: TypeAlias = Callable[[list[Array]], difference.Reading]


def lacks_second_derivative(equation: Equation) -> bool:
    """Whether it is a custom rule that JAX cannot differentiate twice. cuDNN's attention only seems able."""
    if equation.primitive.name not in jaxprs.CUSTOM_RULES or not any(map(jaxprs.is_inexact, equation.invars)):
        return False
    if jaxprs.has_cudnn_attention(*jaxprs.inner_jaxprs(equation)):
        return True

    def twice(*operands: Array) -> Tree:
        kernel, floats, others = _of_floats(equation, operands)
        if not floats:
            return ()

        def first(floats: list[Array]) -> Tree:
            outputs, pullback = jax.vjp(lambda floats: kernel(floats, others)[0], floats)
            return pullback(outputs)

        gradients, pullback = jax.vjp(first, floats)
        return pullback(gradients)

    try:
        jax.make_jaxpr(twice)(*(variable.aval for variable in equation.invars))
    except (ValueError, TypeError, NotImplementedError):
        return True
    return False


def differenced(equation: Equation, *operands: Array) -> list[Array]:
    kernel, floats, others = _of_floats(equation, operands)
    (inner, *_), name = jaxprs.inner_jaxprs(equation), f"the custom rule at {jaxprs.user_line(equation)}"

    def read(floats: list[Array], others: list[Array], w: list[Array]) -> difference.Reading:
        outputs, pullback = jax.vjp(lambda floats: kernel(floats, others)[0], floats)
        return difference.Reading(pullback(w)[0], outputs)

    @jax.custom_vjp
    def gradients(floats: list[Array], others: list[Array], w: list[Array]) -> list[Array]:
        return read(floats, others, w).gradients

    def second(kept: Tree, v: list[Array]) -> Tree:
        x, others, w = kept
        at: _Reader = functools.partial(read, others=others, w=w)
        # A difference magnifies rounding, and that of TF32, a GPU's default, would then be over 1%.
        with jax.default_matmul_precision("highest"):
            if any(map(_is_float32_product, equations(inner))):
                at = _retraced_in_full_precision(at, x)
            found = difference.along(xp, at, x, v, range(len(x)), w, _epsilon(inner), name)
        return found[: len(x)], None, found[len(x) :]

    gradients.defvjp(lambda *inputs: (gradients(*inputs), inputs), second)
    whole = jax.custom_vjp(kernel)
    whole.defvjp(lambda *inputs: (whole(*inputs), inputs), lambda inputs, w: (gradients(*inputs, w[0]), None))
    parts = [iter(part) for part in whole(floats, others)]
    return [next(parts[not jaxprs.is_inexact(variable)]) for variable in equation.outvars]


@jax.custom_jvp
def _constant(x: Array) -> Array:
    """`x`, which must not be differentiated."""
    return x


@_constant.defjvp
def _refuse_tangent(primals: Tree, tangents: Tree) -> Tree:
    raise UnsupportedCritic(
        "A custom_vjp or custom_jvp function closes over an array that is differentiated, to which its rule "
        "gives no derivative. Pass that array as an argument."
    )


def _of_floats(
    equation: Equation, operands: tuple[Array, ...]
) -> tuple[Callable[..., Tree], list[Array], list[Array]]:
    """The equation as a function of its inexact arguments and its others, with results likewise; and those.

    The arrays that the rule closes over are its first operands, and count among the others.
    """
    count = equation.params["num_consts"]
    is_other = [n < count or not jaxprs.is_inexact(variable) for n, variable in enumerate(equation.invars)]

    def kernel(floats: list[Array], others: list[Array]) -> Tree:
        parts = iter(floats), iter(others)
        results = jaxprs.bind(equation, *(next(parts[side]) for side in is_other))
        return [a for a in results if xp.is_inexact(a)], [a for a in results if not xp.is_inexact(a)]

    arrays = [_constant(a) if n < count else a for n, a in enumerate(map(jnp.asarray, operands))]
    floats, others = ([a for a, its in zip(arrays, is_other, strict=True) if its == side] for side in (0, 1))
    return kernel, floats, others


def _epsilon(jaxpr: Jaxpr) -> float:
    """The rounding error of the coarsest dtype in the kernel."""
    made = [variable.aval for equation in equations(jaxpr) for variable in equation.outvars]
    dtypes = {aval.dtype for aval in made if aval.shape and jnp.issubdtype(aval.dtype, jnp.floating)}
    return max((float(jnp.finfo(dtype).eps) for dtype in dtypes), default=float(jnp.finfo(jnp.float32).eps))


def _is_float32_product(equation: Equation) -> bool:
    is_product = equation.primitive.name in ("dot_general", "conv_general_dilated", "ragged_dot_general")
    return is_product and equation.invars[0].aval.dtype == jnp.float32


def _retraced_in_full_precision(at: _Reader, x: list[Array]) -> _Reader:
    """`at` with every float32 product at the highest precision. A traced one ignores JAX's flag."""
    closed, shapes = jax.make_jaxpr(at, return_shape=True)(x)
    run = functools.partial(jax.core.eval_jaxpr, _in_full_precision(jaxprs.plain(closed)), closed.consts)
    return lambda x: jax.tree.unflatten(jax.tree.structure(shapes), run(*x))


def _in_full_precision(parameter: Tree) -> Tree:
    """A parameter of an equation, with the products of any jaxpr in it at the highest precision."""
    if type(parameter) is tuple:
        return tuple(map(_in_full_precision, parameter))
    if not hasattr(parameter, "eqns"):
        return parameter
    if not isinstance(parameter, Jaxpr):
        return parameter.replace(jaxpr=_in_full_precision(parameter.jaxpr))

    def raised(equation: Equation) -> Equation:
        params = {name: _in_full_precision(value) for name, value in equation.params.items()}
        if _is_float32_product(equation):
            params["precision"] = (jax.lax.Precision.HIGHEST,) * 2
        return equation.replace(params=params)

    return parameter.replace(eqns=list(map(raised, parameter.eqns)))
