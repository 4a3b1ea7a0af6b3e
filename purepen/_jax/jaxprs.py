"""Making, walking and running jaxprs."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Var

from purepen._core import batch_norm
from purepen._core.arrays import Tree
from purepen._jax import arrays as xp

Equation: TypeAlias = Any
Variable: TypeAlias = Any
"""A variable of a jaxpr, or a literal."""

CHECKPOINTS = ("checkpoint", "remat", "remat2")
CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
"""What tracing raises for a function that branches on an array."""
_LIBRARIES = ("jax", "flax", "equinox", "purepen", "contextlib", "functools")


def trace(fn: Callable[..., Tree], *args: Tree) -> tuple[ClosedJaxpr, Tree]:
    """The jaxpr, and the shapes of the results. Outside jit, a table that `fn` caches is no tracer."""
    with contextlib.nullcontext() if xp.is_staging() else jax.ensure_compile_time_eval():
        return jax.make_jaxpr(fn, return_shape=True)(*args)


def plain(closed: ClosedJaxpr | Jaxpr) -> Jaxpr:
    """JAX 0.11 makes the two one class."""
    found: Any = getattr(closed, "jaxpr", closed)
    return found


def without_constants(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with its constants as its first inputs."""
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])


def bind(equation: Equation, *operands: Array) -> list[Array]:
    """Evaluate one equation, by `eval_jaxpr`, which knows how each version of JAX passes its parameters."""
    inputs = [Var(variable.aval) for variable in equation.invars]
    alone = _empty().replace(invars=inputs, outvars=equation.outvars, eqns=[equation.replace(invars=inputs)])
    return jax.core.eval_jaxpr(alone, [], *operands)


@functools.cache
def _empty() -> Jaxpr:
    return jax.make_jaxpr(lambda: ())().jaxpr


def is_inexact(variable: Variable) -> bool:
    """Whether it can have a gradient."""
    return jnp.issubdtype(getattr(variable.aval, "dtype", bool), jnp.inexact)


def user_line(equation: Equation) -> str | None:
    """The user's line that made the equation. Frames outside its jaxpr may be an earlier caller's."""
    files = filter(None, (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES))
    places = [path.parent if (path := Path(file)).stem == "__init__" else path for file in files]
    for frame in getattr(equation.source_info.traceback, "frames", ()):
        if not any(map(Path(frame.file_name).is_relative_to, places)):
            return f"{frame.file_name}, line {frame.line_num}"
        if frame.function_name.startswith("trace_to_jaxpr"):
            break
    return None


def inner_jaxprs(equation: Equation) -> list[Jaxpr]:
    found: list[Any] = jax.tree.leaves(list(equation.params.values()))
    return [plain(item) for item in found if hasattr(item, "eqns")]


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """The jaxpr's equations, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def has_batch_norm(jaxpr: Jaxpr) -> bool:
    sums = (
        e for e in equations(jaxpr) if e.primitive.name in ("reduce_sum", "psum") and 0 in e.params["axes"]
    )
    tracebacks = filter(None, (equation.source_info.traceback for equation in sums))
    return any(batch_norm.is_on_stack(traceback.raw_frames()[0]) for traceback in tracebacks)


def has_cudnn_attention(*jaxprs: Jaxpr) -> bool:
    return any(
        e.primitive.name.startswith("dot_product_attention_") for jaxpr in jaxprs for e in equations(jaxpr)
    )
