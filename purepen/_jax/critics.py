"""A JAX critic, as the objectives see it."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from purepen._core.arrays import Tree
from purepen._core.errors import no_path, scale_lost_in_rounding
from purepen._core.evaluate import each_alone, rejoined
from purepen._core.evaluation import Cotangent, Evaluation, Output, Scores, Term, each
from purepen._core.options import Method
from purepen._core.random import HostPosition
from purepen._core.trees import inexact_in, with_inexact
from purepen._jax import arrays as xp
from purepen._jax import definition, float16, jaxprs

T = TypeVar("T")
Forward = Callable[[list[Array], list[Array]], Output]
"""A pass of the critic, on the data's arrays and the other per-sample arrays."""
Summands = Callable[[list[Array], list[Array]], tuple[Scores, Tree]]
"""A critic as `definition.py` takes it."""


class JaxCritic:
    """`purepen._core.evaluation.Critic`: `grad` of the summed scores, or `vmap(grad)`."""

    def __init__(self, forward: Forward, evaluation: Evaluation, method: Method) -> None:
        self.forward, self.evaluation, self.method = forward, evaluation, method

    def output(self, x: list[Array], arrays: list[Array]) -> Output:
        if self.method == "batch":
            return self.forward(x, arrays)
        alone = each_alone(xp, x, arrays, self.evaluation.pack)
        return self._joined(jax.vmap(self.forward)(*alone), x, arrays)

    def output_pair(
        self, x: list[Array], other: list[Array], arrays: list[Array], *, refuses_half: bool
    ) -> tuple[Output, Output]:
        """The outputs at two points, from one trace, so that the critic's Python draws the same at each."""
        try:
            traced, shapes = jaxprs.trace(lambda x: self.output(x, arrays), x)
        except jaxprs.NEEDS_VALUES:
            start = HostPosition()
            moved = self.output(other, arrays)
            start.restore()
            results, pair = [], (self.output(x, arrays), moved)
        else:
            results = [v.aval for equation in jaxprs.equations(traced.jaxpr) for v in equation.outvars]
            found = (jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *point) for point in (x, other))
            pair = tuple(jax.tree.unflatten(jax.tree.structure(shapes), leaves) for leaves in found)
        dtypes = {str(getattr(array, "dtype", None)) for array in (*x, *results, *each(pair[0].scores))}
        if refuses_half and dtypes & {"float16", "bfloat16"}:
            raise scale_lost_in_rounding()
        return pair

    def differentiate(
        self, term: Term[T], x: list[Array], arrays: list[Array], cotangent: Cotangent | None = None
    ) -> T:
        forward = weighted(self.forward, cotangent)

        def scaled(x: list[Array], scale: Array) -> tuple[list[Array], list[Array]]:
            def larger(x: list[Array], arrays: list[Array]) -> tuple[Scores, Tree]:
                scores, output = forward(x, arrays)
                return jax.tree.map(lambda array: xp.widen(array) * scale, (scores, inexact_in(xp, output)))

            return self._apply(lambda *found: found, larger, x, arrays)

        def in_range(gradients: list[Array], output: Output) -> T:
            if any(array.dtype == jnp.float16 for array in (*x, *each(output.scores))):
                gradients, wide = float16.in_range(scaled, x, gradients)
                output = with_inexact(xp, output, wide)
            return term(gradients, output)

        return self._apply(in_range, forward, x, arrays)

    def _apply(self, term: Callable[..., T], forward: Summands, x: list[Array], arrays: list[Array]) -> T:
        if self.method == "batch":
            return term(*definition.input_gradient(forward, x, arrays))

        def of_batch(*found: Tree) -> T:
            return term(*self._joined(found, x, arrays))

        alone = each_alone(xp, x, arrays, self.evaluation.pack)
        return definition.penalties(forward, of_batch, *alone)

    def _joined(self, results: Tree, x: list[Array], arrays: list[Array]) -> Tree:
        if self.evaluation.squeezed and len(x[0]) > self.evaluation.pack:
            jax.eval_shape(lambda: self.forward(x, arrays))  # raises if the scores were a mean
        return rejoined(xp, results)


def weighted(forward: Forward, cotangent: Cotangent | None) -> Summands:
    """The scores times the cotangent. Differentiating them raises if they do not depend on the data."""

    def summands(x: list[Array], arrays: list[Array]) -> tuple[Scores, Output]:
        output = forward(x, arrays)
        scores = _needing_a_path(output.scores, x)
        return scores if cotangent is None else jax.tree.map(lambda s: s * cotangent(s), scores), output

    return summands


@jax.custom_jvp
def _needing_a_path(scores: Scores, x: list[Array]) -> Scores:
    return scores


def _path_rule(primals: tuple[Scores, Tree], tangents: tuple[Scores, Tree]) -> tuple[Scores, Scores]:
    if all(isinstance(tangent, SymbolicZero) for tangent in each(tangents[0])):
        raise no_path()
    return primals[0], tangents[0]


_needing_a_path.defjvp(_path_rule, symbolic_zeros=True)
