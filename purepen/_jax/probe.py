"""Refuse a JAX critic whose batch cannot be split. The answer is needed while `jit` is still tracing."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr

from purepen._core.errors import UnsupportedCritic
from purepen._core.evaluate import by_sample
from purepen._core.evaluation import Output
from purepen._core.probe import Probe
from purepen._core.problem import Problem
from purepen._jax import arrays as xp
from purepen._jax import meshes
from purepen._jax.critics import Forward
from purepen._jax.jaxprs import equations


def refuse_if_unsplittable(forward: Forward, problem: Problem, needed_by: str | None) -> None:
    """Traced values, among the data or behind `forward`, are replaced by made-up ones."""
    traces: dict[int, tuple[ClosedJaxpr, Output]] = {}

    def concretely(x: list[Array], arrays: list[Array]) -> Output:
        if len(x[0]) not in traces:
            traces[len(x[0])] = jax.make_jaxpr(forward, return_shape=True)(x, arrays)
        traced, shapes = traces[len(x[0])]
        found = jax.core.eval_jaxpr(traced.jaxpr, list(map(_concrete, traced.consts)), *x, *arrays)
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    def drew() -> bool:
        return any(_draws(traced.jaxpr) for traced, _ in traces.values())

    batch = problem.batches[0]
    with jax.core.eval_context(), jax.debug_nans(False):
        inputs = meshes.gathered(jax.tree.map(_concrete, (batch.x, batch.arrays)))
        probe = Probe(xp, concretely, drew, inputs, problem.samples[0])
        if needed_by:
            probe.refuse_interaction(needed_by, problem.chunk_size)
        else:
            probe.refuse_shared_arrays()
        made = (e.primitive.name for traced, _ in traces.values() for e in equations(traced.jaxpr))
        if problem.chunk_size and "new_ref" in made:
            raise UnsupportedCritic(
                "critic_fn makes a mutable array, which JAX cannot differentiate twice in the loop over "
                "chunks. Use ordinary arrays, or leave chunk_size out."
            )
        if problem.objective.kept:
            probe.refuse_unjoinable_output()


def refuse_repeated_draws(forward: Forward, problem: Problem, size: int) -> None:
    """Raise if the batch, `size` samples at a time, would draw fewer random numbers than it does whole.

    `vmap` tells: it repeats a draw for each part only if its key comes from that part's own arrays.
    """
    inputs, samples = (problem.batches[0].x, problem.batches[0].arrays), problem.samples[0]

    def part(array: Array) -> jax.ShapeDtypeStruct:
        shape = (math.ceil(samples / size), len(array) // samples * size, *array.shape[1:])
        return jax.ShapeDtypeStruct(shape, array.dtype)

    parts = by_sample(xp, inputs, samples) if size == 1 else jax.tree.map(part, inputs)
    split = _draws(jax.make_jaxpr(jax.vmap(forward))(*parts).jaxpr)
    try:
        repeats = split and split < _draws(jax.make_jaxpr(forward)(*inputs).jaxpr)
    except (TypeError, ValueError, AssertionError):  # it takes nothing but a part, so it draws for a part
        return
    if repeats:
        raise UnsupportedCritic(
            'chunk_size, method="vmap" and per_sample_grads call critic_fn on parts of the batch, and with '
            "its one key every part would get the same dropout mask or noise. Give each sample a key, with "
            "args=(jax.random.split(key, len(real)),), and vmap the critic over samples and keys."
        )


def _draws(jaxpr: Jaxpr) -> int:
    """How many random numbers it makes."""
    return sum(e.outvars[0].aval.size for e in equations(jaxpr) if e.primitive.name == "random_bits")


def _concrete(like: Array) -> Array:
    """A made-up float is small and positive, so that it serves as a weight or a variance alike."""
    if not isinstance(like, jax.core.Tracer):
        return like
    if xp.is_float(like):
        numbers = np.random.default_rng(0).uniform(0.5, 1, like.shape) / max(like.size, 1) ** 0.5
        return jnp.asarray(numbers, like.dtype)
    if jnp.issubdtype(like.dtype, jnp.integer):
        return jnp.asarray(np.arange(like.size).reshape(like.shape) % 2, like.dtype)
    return jnp.ones(like.shape, bool) if like.dtype == bool else jnp.zeros(like.shape, like.dtype)
