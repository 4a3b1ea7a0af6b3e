"""The input gradients of a JAX critic."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from purepen._calling import Caller, Scores, each
from purepen._errors import no_path
from purepen._jax import arrays as xp
from purepen._jax import float16
from purepen._pieces import by_sample, rejoined
from purepen._readings import Seeds, add_up

Forward = Callable[[list[Array], list[Array]], Scores]


def gradient_of_sum(
    forward: Forward, x: list[Array], arrays: list[Array], seeds: Seeds | None, scale: Any = 1
) -> tuple[Scores, list[Array]]:
    """The scores, and `scale` times the gradient of their sum."""

    def total(x: list[Array]) -> tuple[Array, Scores]:
        scores = forward(x, arrays)
        summed = add_up(
            [xp.widen(array if seeds is None else array * seeds(array)).sum() for array in each(scores)]
        )
        return _needing_a_path(summed, x) * scale, scores

    gradients, scores = jax.grad(total, has_aux=True)(x)
    return scores, gradients


class JaxCritic:
    """`purepen._readings.Critic` for one visit: `grad` of the summed scores, or `vmap(grad)`."""

    def __init__(self, critic: Callable[..., Any], caller: Caller, method: str) -> None:
        self.critic, self.caller, self.method = critic, caller, method

    def scores(self, x: list[Array], arrays: list[Array]) -> Scores:
        return self._by_method(self.forward, x, arrays)

    def score_pair(self, x: list[Array], other: list[Array], arrays: list[Array]) -> tuple[Scores, Scores]:
        jax.eval_shape(lambda: gradient_of_sum(self.scores, x, arrays, None))  # raises if there is no path
        return self.scores(x, arrays), self.scores(other, arrays)

    def gradients(
        self, x: list[Array], arrays: list[Array], seeds: Seeds | None
    ) -> tuple[Scores, list[Array]]:
        def scaled(x: list[Array], scale: Any) -> tuple[Scores, list[Array]]:
            return self._by_method(
                lambda x, arrays: gradient_of_sum(self.forward, x, arrays, seeds, scale), x, arrays
            )

        scores, gradients = scaled(x, 1)
        if any(array.dtype == jnp.float16 for array in (*x, *each(scores))):
            return float16.in_range(scaled, x, gradients)
        return scores, gradients

    def forward(self, x: list[Array], arrays: list[Array]) -> Scores:
        return self.caller(xp, self.critic, x, arrays)

    def _by_method(self, fn: Callable[..., Any], x: list[Array], arrays: list[Array]) -> Any:
        if self.method == "batch":
            return fn(x, arrays)
        samples = x[0].shape[0] // self.caller.pack
        result = jax.vmap(fn)(*jax.tree.map(lambda array: by_sample(array, samples), (x, arrays)))
        if self.caller.squeezed and samples > 1:
            jax.eval_shape(lambda: self.forward(x, arrays))
        return jax.tree.map(rejoined, result)


@jax.custom_jvp
def _needing_a_path(score: Array, x: list[Array]) -> Array:
    """`score`, but differentiating it by `x` raises if JAX can see that the result is zero."""
    return score


def _path_rule(primals: tuple[Array, Any], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    if isinstance(tangents[0], SymbolicZero):
        raise no_path()
    return primals[0], tangents[0]


_needing_a_path.defjvp(_path_rule, symbolic_zeros=True)
