"""`_jax/definition.py`'s derivatives as marks in a jaxpr, so that JAX takes none of them.

`interpreter.py` starts a graph at each `TRACK`, and calls `torch.autograd.grad` at the `GRADIENT` that
closes it. The pairs nest like brackets.
"""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.extend.core import Primitive

from purepen._core.arrays import Tree

TRACK = Primitive("purepen_track")
TRACK.multiple_results = True
TRACK.def_abstract_eval(lambda *arrays: arrays)

GRADIENT = Primitive("purepen_gradient")
GRADIENT.multiple_results = True
GRADIENT.def_abstract_eval(lambda total, *arrays, needs_path: arrays)


def tracked(arrays: Sequence[Array]) -> list[Array]:
    return TRACK.bind(*arrays) if arrays else []


def value_and_pullback(
    fn: Callable[[list[Array]], tuple[Array, Tree]], arrays: Sequence[Array], *, needs_path: bool = False
) -> Tree:
    """Marks for `jax.vjp` with `has_aux`. Call the pullback once, before any that was made earlier.

    With `needs_path`, a value that does not depend on `arrays` is an error.
    """
    value, aux = fn(inputs := tracked(arrays))

    def pullback(cotangent: Array | float) -> tuple[list[Array]]:
        total = (value * cotangent).sum()
        return (GRADIENT.bind(total, *inputs, needs_path=needs_path) if inputs else [],)

    return value, pullback, aux


def gradient(fn: Callable[[list[Array]], Array], arrays: Sequence[Array]) -> list[Array]:
    """Marks for `jax.grad(fn)(arrays)`."""
    return value_and_pullback(lambda arrays: (fn(arrays), ()), arrays)[1](1.0)[0]


def per_sample_grads(penalty: Callable[[Tree, Tree], Array], params: Sequence[Array], samples: Tree) -> Tree:
    """Marks for each sample's gradient, one sample after another."""
    return jax.lax.map(lambda sample: gradient(lambda params: penalty(params, sample), params), samples)
