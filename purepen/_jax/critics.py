"""A JAX critic, as the objectives see it."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from purepen._core.arrays import Tree
from purepen._core.errors import no_path
from purepen._core.evaluate import each_alone, rejoined
from purepen._core.evaluation import Cotangent, Evaluation, Scores, Term, each
from purepen._core.options import Method
from purepen._jax import arrays as xp
from purepen._jax import definition, difference, float16
from purepen._jax.memory import in_bounded_memory

T = TypeVar("T")
Forward = Callable[[list[Array], list[Array]], Scores]
"""The scores, from the data's arrays and the other per-sample arrays."""


class JaxCritic:
    """`purepen._core.evaluation.Critic`: `grad` of the summed scores, or `vmap(grad)`."""

    def __init__(
        self, forward: Forward, evaluation: Evaluation, method: Method, *, differences: bool
    ) -> None:
        self.forward, self.evaluation, self.method = in_bounded_memory(forward), evaluation, method
        self.differences = differences

    def scores(self, x: list[Array], arrays: list[Array]) -> Scores:
        if self.method == "batch":
            return self.forward(x, arrays)
        alone = each_alone(xp, x, arrays, self.evaluation.pack)
        return self._joined(jax.vmap(self.forward)(*alone), x, arrays)

    def score_pair(self, x: list[Array], other: list[Array], arrays: list[Array]) -> tuple[Scores, Scores]:
        jax.eval_shape(lambda: definition.input_gradient(weighted(self.scores, None), x, arrays))
        return self.scores(x, arrays), self.scores(other, arrays)

    def differentiate(
        self, term: Term[T], x: list[Array], arrays: list[Array], cotangent: Cotangent | None = None
    ) -> T:
        forward = weighted(self.forward, cotangent)

        def scaled(x: list[Array], scale: Array) -> tuple[list[Array], Scores]:
            def larger(x: list[Array], arrays: list[Array]) -> Scores:
                return jax.tree.map(lambda scores: xp.widen(scores) * scale, forward(x, arrays))

            return self._apply(lambda *found: found, larger, x, arrays)

        def in_range(gradients: list[Array], scores: Scores) -> T:
            if any(array.dtype == jnp.float16 for array in (*x, *each(scores))):
                gradients, scores = float16.in_range(scaled, x, gradients)
            return term(gradients, scores)

        return self._apply(in_range, forward, x, arrays)

    def _apply(self, term: Term[T], forward: Forward, x: list[Array], arrays: list[Array]) -> T:
        if self.method == "batch":
            return term(*(difference if self.differences else definition).input_gradient(forward, x, arrays))

        def of_batch(*found: Tree) -> T:
            return term(*self._joined(found, x, arrays))

        alone = each_alone(xp, x, arrays, self.evaluation.pack)
        if self.differences:
            return of_batch(*jax.vmap(functools.partial(difference.input_gradient, forward))(*alone))
        return definition.penalties(forward, of_batch, *alone)

    def _joined(self, results: Tree, x: list[Array], arrays: list[Array]) -> Tree:
        if self.evaluation.squeezed and len(x[0]) > self.evaluation.pack:
            jax.eval_shape(lambda: self.forward(x, arrays))  # raises if the scores were a mean
        return rejoined(xp, results)


def weighted(forward: Forward, cotangent: Cotangent | None) -> Forward:
    """`forward` times the cotangent. Differentiating it raises if the scores do not depend on the data."""

    def summands(x: list[Array], arrays: list[Array]) -> Scores:
        scores = _needing_a_path(forward(x, arrays), x)
        return scores if cotangent is None else jax.tree.map(lambda part: part * cotangent(part), scores)

    return summands


@jax.custom_jvp
def _needing_a_path(scores: Scores, x: list[Array]) -> Scores:
    return scores


def _path_rule(primals: tuple[Scores, Tree], tangents: tuple[Scores, Tree]) -> tuple[Scores, Scores]:
    if all(isinstance(tangent, SymbolicZero) for tangent in each(tangents[0])):
        raise no_path()
    return primals[0], tangents[0]


_needing_a_path.defjvp(_path_rule, symbolic_zeros=True)
