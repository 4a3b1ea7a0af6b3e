"""`second_derivative="difference"` in JAX: for each custom rule that has only one derivative."""

import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Jaxpr

from purepen._core import difference
from purepen._core.arrays import DType, Tree
from purepen._jax import arrays as xp
from purepen._jax import jaxprs
from purepen._jax.jaxprs import Equation, equations

_FULL_PRECISION = re.compile(r"HIGHEST|^FLOAT32|^F32_|^F64_|_X[369]$")


def lacks_second_derivative(equation: Equation) -> bool:
    """Whether it is a custom rule that JAX cannot differentiate twice. cuDNN's attention only seems able."""
    if equation.primitive.name not in jaxprs.CUSTOM_RULES or not any(map(jaxprs.is_inexact, equation.invars)):
        return False
    if jaxprs.has_cudnn_attention(*jaxprs.inner_jaxprs(equation)):
        return True

    def twice(*operands: Array) -> Tree:
        kernel, floats, others = _of_floats(equation, operands)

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
        at = functools.partial(read, others=others, w=w)
        found = difference.along(xp, at, x, v, range(len(x)), w, _epsilon(inner), name)
        return found[: len(x)], None, found[len(x) :]

    gradients.defvjp(lambda *inputs: (gradients(*inputs), inputs), second)
    whole = jax.custom_vjp(kernel)
    whole.defvjp(lambda *inputs: (whole(*inputs), inputs), lambda inputs, w: (gradients(*inputs, w[0]), None))
    parts = [iter(part) for part in whole(floats, others)]
    return [next(parts[not jaxprs.is_inexact(variable)]) for variable in equation.outvars]


def _of_floats(
    equation: Equation, operands: tuple[Array, ...]
) -> tuple[Callable[..., Tree], list[Array], list[Array]]:
    """The equation as a function of its inexact operands and its others, with results likewise; and those."""

    def apart(arrays: Tree) -> tuple[list[Array], list[Array]]:
        return [a for a in arrays if xp.is_inexact(a)], [a for a in arrays if not xp.is_inexact(a)]

    def kernel(floats: list[Array], others: list[Array]) -> Tree:
        parts = iter(floats), iter(others)
        return apart(jaxprs.bind(equation, *(next(parts[not jaxprs.is_inexact(v)]) for v in equation.invars)))

    return kernel, *apart(list(map(jnp.asarray, operands)))


def _epsilon(jaxpr: Jaxpr) -> float:
    """Of the coarsest arithmetic in the kernel."""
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
