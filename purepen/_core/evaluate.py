"""The loop over a problem's evaluations, and what chunks of it need."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

from purepen._core.arrays import Array, Arrays, Tree
from purepen._core.evaluation import Batch, Critic, Place, Scalars
from purepen._core.objectives import Objective, PerSample, Results
from purepen._core.options import Function
from purepen._core.problem import Problem
from purepen._core.terms import add_up
from purepen._core.trees import inexact_in

Sweep = Callable[[Callable[[Batch], PerSample], Batch], PerSample]
"""Applies a function to a batch. JAX's does so chunk by chunk, in a loop that it can compile."""


def evaluate(xp: Arrays, critics: Sequence[Critic], problem: Problem) -> tuple[Array, Tree]:
    """The objective's value, and what is returned beside it."""
    return problem.objective.reduce(xp, measure(xp, critics, problem), problem.scalars)


def measure(xp: Arrays, critics: Sequence[Critic], problem: Problem, sweep: Sweep | None = None) -> Results:
    results = {}
    for critic, evaluation, batch in zip(critics, problem.evaluations, problem.batches, strict=True):
        place = evaluation.place
        fn = functools.partial(problem.objective.measure, xp, critic, place, scalars=problem.scalars)
        results[place] = fn(batch) if sweep is None else sweep(fn, batch)
    return results


def joined(xp: Arrays, parts: Sequence[Results]) -> Results:
    """The chunks' results, as those of the whole problem."""
    if len(parts) == 1:
        return parts[0]
    return {
        place: xp.tree_map(lambda *rows: xp.concatenate(list(rows)), *(p[place] for p in parts if place in p))
        for place in parts[0]
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunk(Objective):
    """An objective on one chunk. Beside its value it gives what it measured, for `joined`.

    Its value is the chunk's own, for an objective that `is_mean_of_samples`. Any other objective must see
    the whole batch first. It then gives each measured number a cotangent, and a `weighted` chunk's value is
    their dot product: by the chain rule the chunks' gradients add up to the batch's.
    """

    whole: Objective
    has_value: bool = True
    weighted: bool = False

    @staticmethod
    def of(whole: Objective, *, has_value: bool = True, weighted: bool = False) -> "Chunk":
        return Chunk(whole.kind, whole.reduction, whole=whole, has_value=has_value, weighted=weighted)

    def with_functions(self, wrap: Callable[[Function], Function]) -> Self:
        """A chunk never calls them."""
        return dataclasses.replace(self, whole=self.whole.with_functions(lambda function: id))

    def measure(self, xp: Arrays, critic: Critic, place: Place, batch: Batch, scalars: Scalars) -> PerSample:
        return self.whole.measure(xp, critic, place, batch, scalars)

    def reduce(self, xp: Arrays, results: Results, scalars: Scalars) -> tuple[Array, Tree]:
        value = None
        if self.weighted:
            pairs = zip(differentiable(xp, results), scalars.constants, strict=True)
            shares = [(xp.widen(a) * c.conj()).sum().real for a, c in pairs if c is not None]
            value = add_up(shares) if shares else xp.constant(differentiable(xp, results)[0]).sum()
        elif self.has_value:
            value = self.whole.reduce(xp, results, scalars)[0]
        return value, list(results.values())

    @property
    def scored(self) -> tuple[Place, ...]:
        return self.whole.scored

    @property
    def has_loss(self) -> bool:
        return self.whole.has_loss

    @property
    def kept(self) -> tuple[Place, ...]:
        return self.whole.kept

    @property
    def advances_state(self) -> bool:  # type: ignore[override]
        return self.whole.advances_state


def differentiable(xp: Arrays, results: Results) -> list[Array]:
    """The measured arrays that an objective's value may depend on."""
    return inexact_in(xp, [(result.output, result.terms, result.gradients) for result in results.values()])


def take(xp: Arrays, tree: Tree, samples: int, start: int, stop: int) -> Tree:
    """Samples `start` to `stop` of per-sample arrays that hold `samples`."""

    def rows(array: Array) -> Array:
        rows_each = array.shape[0] // samples
        return array[start * rows_each : stop * rows_each]

    return xp.tree_map(rows, tree)


def each_alone(xp: Arrays, x: list[Array], arrays: list[Array], pack: int) -> Tree:
    """A critic's arguments, for `vmap`."""
    return by_sample(xp, (x, arrays), x[0].shape[0] // pack)


def by_sample(xp: Arrays, tree: Tree, samples: int) -> Tree:
    """Give each sample a batch axis of its own, for `vmap`."""
    return xp.tree_map(lambda a: a.reshape((samples, a.shape[0] // samples, *a.shape[1:])), tree)


def rejoined(xp: Arrays, tree: Tree) -> Tree:
    """The inverse of `by_sample`."""
    return xp.tree_map(lambda a: a.reshape((a.shape[0] * a.shape[1], *a.shape[2:])), tree)
