"""Run a JAX function in float64, whatever precision it asks for, with its custom rules."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from purepen._bridge.jax_to_torch import control, pooling
from purepen._core.arrays import DType, Tree
from purepen._jax import arrays as xp
from purepen._jax import jaxprs
from purepen._jax.jaxprs import Equation, Variable

_ON_BITS = ("bitcast_convert_type", "pure_callback", "ffi_call")


def wide(dtype: DType) -> DType:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype(np.complex128)
    return np.dtype(np.float64) if jnp.issubdtype(dtype, jnp.floating) else dtype


def doubled(tree: Tree) -> Tree:
    return jax.tree.map(lambda a: a.astype(wide(a.dtype)) if xp.is_inexact(a) else a, tree)


def trace(
    fn: Callable[..., Tree], args: Sequence[Tree], usual: Sequence[Tree], *, usual_x64: bool
) -> tuple[ClosedJaxpr, Tree]:
    """The jaxpr and its results' shapes. `usual` is `args` with the dtypes that `fn` was written for.

    Tracing with those comes first, so that what `fn` caches is what it would have cached. A trace in float64
    is better, since no constant in it is rounded, but `fn` may insist on its dtypes.
    """
    with jax.ensure_compile_time_eval():
        with jax.enable_x64(usual_x64):
            found = jax.make_jaxpr(fn, return_shape=True)(*usual)
        with contextlib.suppress(Exception):
            found = jax.make_jaxpr(fn, return_shape=True)(*args)
    return found


def run(closed: ClosedJaxpr | Jaxpr, *inputs: Array) -> list[Array]:
    jaxpr = jaxprs.plain(closed)
    values = [*getattr(closed, "consts", ()), *inputs]
    known: dict[Variable, Array] = dict(zip((*jaxpr.constvars, *jaxpr.invars), values, strict=True))

    def read(variable: Variable) -> Array:
        return _cast(
            variable.val if isinstance(variable, Literal) else known[variable], wide(variable.aval.dtype)
        )

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, bind(equation, *map(read, equation.invars)), strict=True))
    return list(map(read, jaxpr.outvars))


def _cast(value: Tree, dtype: DType) -> Tree:
    if not isinstance(value, Array):
        return np.asarray(value, dtype)
    return value if value.dtype == dtype else value.astype(dtype)


def bind(equation: Equation, *operands: Array) -> list[Array]:
    """The equation in float64."""
    name, bodies = equation.primitive.name, jaxprs.inner_jaxprs(equation)
    if not any(map(_rounds, (equation, *(e for body in bodies for e in jaxprs.equations(body))))):
        return jaxprs.bind(equation, *operands)
    if pooling.is_pooling(equation):
        return [pooling.exactly(equation, operands)]
    if name in _ON_BITS:
        return jaxprs.bind(equation, *map(_cast, operands, (v.aval.dtype for v in equation.invars)))
    if name in jaxprs.CUSTOM_RULES:
        return _with_rule(equation, operands)
    if name in control.CALLS:
        return run(control.called_by(equation), *operands)
    if name == "reduce_precision":
        return list(operands)
    params = {key: _widened(value) for key, value in equation.params.items()}
    return jaxprs.bind(equation.replace(params=params), *operands)


def _rounds(equation: Equation) -> bool:
    if equation.primitive.name == "reduce_precision" or pooling.is_pooling(equation):
        return True
    dtypes = [variable.aval.dtype for variable in (*equation.invars, *equation.outvars)]
    return any(dtype != wide(dtype) for dtype in dtypes)


def _widened(parameter: Tree) -> Tree:
    if isinstance(parameter, np.dtype):
        return wide(parameter)
    if type(parameter) is tuple:
        return tuple(map(_widened, parameter))
    if not isinstance(parameter, ClosedJaxpr | Jaxpr):
        return parameter
    avals: list[Tree] = [variable.aval for variable in jaxprs.plain(parameter).invars]
    traced = jax.make_jaxpr(functools.partial(run, parameter))(
        *(a.update(dtype=wide(a.dtype)) for a in avals)
    )
    return traced if isinstance(parameter, ClosedJaxpr) else traced.jaxpr


def _with_rule(equation: Equation, operands: Sequence[Array]) -> list[Array]:
    """A rule is tied to the dtypes that it was first called with. So trace it at those, and widen that."""
    inputs, outputs = ([v.aval for v in variables] for variables in (equation.invars, equation.outvars))
    floats = [n for n, variable in enumerate(equation.invars) if jaxprs.is_inexact(variable)]
    results = [n for n, variable in enumerate(equation.outvars) if jaxprs.is_inexact(variable)]

    def vjp(args: Sequence[Array]) -> Tree:
        def of_floats(chosen: dict[int, Array]) -> Tree:
            found = jaxprs.bind(equation, *(dict(enumerate(args)) | chosen).values())
            return [found[n] for n in results], found

        return jax.vjp(of_floats, {n: args[n] for n in floats}, has_aux=True)

    def forward(*args: Array) -> tuple[list[Array], Sequence[Array]]:
        return run(jax.make_jaxpr(lambda args: vjp(args)[2])(inputs), *args), args

    def backward(args: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Array | None, ...]:
        traced = jax.make_jaxpr(lambda args, cs: vjp(args)[1](cs))(inputs, [outputs[n] for n in results])
        found = dict(zip(floats, run(traced, *args, *(cotangents[n] for n in results)), strict=True))
        return tuple(map(found.get, range(len(args))))

    call = jax.custom_vjp(lambda *args: run(control.called_by(equation), *args))
    call.defvjp(forward, backward)
    return call(*operands)
