"""Trace a function and have torch run it, in a way that JAX's `grad`, `jit` and `vmap` can go around."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.extend.core import Jaxpr

from purepen._bridge.jax_to_torch import marks, paths
from purepen._bridge.jax_to_torch.callback import called_back
from purepen._bridge.jax_to_torch.interpreter import Watcher, interpret
from purepen._bridge.jax_to_torch.values import default_device
from purepen._core.arrays import Tree
from purepen._core.errors import UnsupportedCritic
from purepen._core.terms import add_up
from purepen._jax import arrays as xp
from purepen._jax import jaxprs

Chosen = dict[int, Array]
"""A program's chosen inputs, or their gradients, by position."""


def run(
    fn: Callable[..., Tree],
    *args: Tree,
    show: Callable[[Jaxpr], None] = lambda jaxpr: None,
    watcher: Watcher | None = None,
) -> Tree:
    """`fn(*args)`, where `fn` may take derivatives by `marks`. `show` sees its trace."""
    if (mesh := jax.sharding.get_abstract_mesh()).manual_axes or mesh.explicit_axes:
        raise UnsupportedCritic(
            'backend="torch" and crosscheck run on one device, so they cannot follow shard_map, pmap or a '
            "mesh with explicit axes. Call them outside, on a batch that fits one device; or use "
            'backend="jax".'
        )
    try:
        traced, shapes = jaxprs.trace(fn, *args)
    except jaxprs.NEEDS_VALUES as error:
        raise UnsupportedCritic(
            'backend="torch" and crosscheck trace a JAX critic, and any loss of yours, as jit does; but one '
            f"of them needs an array's value ({type(error).__name__}). Use jnp.where or lax.cond there, or "
            'backend="jax".'
        ) from error
    show(traced.jaxpr)
    paths.check(program := jaxprs.without_constants(traced.jaxpr))
    inputs = [*traced.consts, *jax.tree.leaves(args)]
    if _is_traced(inputs):
        results = _differentiable(program, watcher)(*inputs)
    else:
        results = interpret(program, inputs, watcher)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _is_traced(arrays: Sequence[Tree]) -> bool:
    return xp.is_staging() or any(isinstance(array, jax.core.Tracer) for array in arrays)


def _differentiable(program: Jaxpr, watcher: Watcher | None) -> Callable[..., list[Array]]:
    """The program as a function whose derivative is another marked program, so torch takes every order."""

    def forward(*primals: CustomVJPPrimal) -> tuple[list[Array], Tree]:
        inputs = [primal.value for primal in primals]
        wanted = [p.perturbed and jaxprs.is_inexact(v) for p, v in zip(primals, program.invars, strict=True)]
        chosen = {n: array for n, array in enumerate(inputs) if wanted[n]}
        live = [n for n, depends in enumerate(paths.dependent(program, wanted)) if depends]
        avals: list[Tree] = [program.outvars[n].aval for n in live]
        if live and not avals[0].shape and jnp.issubdtype(avals[0].dtype, jnp.floating):
            # The value's gradient is had in the same run, and is usually all that is wanted.
            results, gradients = run(pulled_back, inputs, chosen, {live[0]: 1.0}, watcher=watcher)
            return results, ({live[0]: gradients}, (inputs, chosen))
        return call(*inputs), ({}, (inputs, chosen))

    def backward(kept: Tree, cotangents: Sequence[Array]) -> tuple[Array | None, ...]:
        known, given = kept
        weights = {n: c for n, c in enumerate(cotangents) if not isinstance(c, SymbolicZero)}
        found: Chosen = {}
        if weights.keys() - known.keys():
            found = run(pulled_back, *given, weights, watcher=watcher)[1]
        elif weights:
            ((n, weight),) = weights.items()
            found = {position: (g * weight).astype(g.dtype) for position, g in known[n].items()}
        return tuple(map(found.get, range(len(program.invars))))

    def pulled_back(inputs: list[Array], chosen: Chosen, weights: Chosen) -> tuple[list[Array], Chosen]:
        def total(tracked: list[Array]) -> tuple[Array, list[Array]]:
            swapped = dict(enumerate(inputs)) | dict(zip(chosen, tracked, strict=True))
            results = jax.core.eval_jaxpr(program, [], *swapped.values())
            return add_up([xp.widen(results[n] * w).real.sum() for n, w in weights.items()]), results

        _, pullback, results = marks.value_and_pullback(total, list(chosen.values()))
        return results, dict(zip(chosen, pullback(1.0)[0], strict=True))

    @jax.custom_vjp
    def call(*inputs: Array) -> list[Array]:
        if not _is_traced(inputs):
            return interpret(program, inputs, watcher)
        in_torch = functools.partial(interpret, program, watcher=watcher, device=default_device())
        return called_back(in_torch, inputs, [v.aval for v in program.outvars])

    call.defvjp(forward, backward, symbolic_zeros=True)
    return call
