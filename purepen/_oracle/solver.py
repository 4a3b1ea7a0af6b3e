"""The JAX half of the oracle: the penalty and its gradient, from recorded forward passes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from purepen._calling import Scores
from purepen._jax import arrays as xp
from purepen._jax.critics import gradient_of_sum
from purepen._oracle.program import Program
from purepen._oracle.replay import replay
from purepen._pieces import Outcome, Piece, evaluate
from purepen._plan import Plan
from purepen._readings import Seeds

CACHE_SIZE = 64


class Replayed(NamedTuple):
    """A recorded function. `captured` numbers the problem's inputs that it reads."""

    program: Program
    captured: tuple[int, ...]
    returns_list: bool

    def __call__(self, inputs: Sequence[Array], x: Sequence[Array]) -> Scores:
        outputs = replay(self.program, x, [inputs[number] for number in self.captured])
        return outputs if self.returns_list else outputs[0]


class Problem(NamedTuple):
    """All that the compiled code depends on. Arrays are referred to by their number among the inputs."""

    plan: Plan
    loss: Replayed | None
    runs: tuple[tuple[Replayed, ...], ...]
    piece: Any
    piece_inputs: tuple[int, ...]
    wanted: tuple[int, ...]


class ReplayedCritic:
    """`purepen._readings.Critic` for one visit. The recordings already hold its extra arguments."""

    def __init__(self, runs: Sequence[Replayed], inputs: Sequence[Array]) -> None:
        self.runs, self.inputs = runs, inputs

    def scores(self, x: list[Array], arrays: list[Array]) -> Scores:
        return self.runs[-1](self.inputs, x)

    def score_pair(self, x: list[Array], other: list[Array], arrays: list[Array]) -> tuple[Scores, Scores]:
        return self.scores(x, arrays), self.runs[0](self.inputs, other)

    def gradients(
        self, x: list[Array], arrays: list[Array], seeds: Seeds | None
    ) -> tuple[Scores, list[Array]]:
        return gradient_of_sum(self.scores, x, arrays, seeds)


@functools.lru_cache(CACHE_SIZE)
def solver(problem: Problem, differentiates: bool) -> Callable[..., tuple[Outcome, list[Array]]]:
    """From the inputs and the value's cotangent (None for one), the outcome and the wanted gradients."""

    def solve(inputs: list[Array], cotangent: Array | None) -> tuple[Outcome, list[Array]]:
        def of_wanted(wanted: list[Array]) -> tuple[Array, Outcome]:
            chosen = dict(zip(problem.wanted, wanted, strict=True))
            outcome = _outcome(problem, [chosen.get(number, array) for number, array in enumerate(inputs)])
            return (outcome.value if cotangent is None else (outcome.value * cotangent).sum()), outcome

        if not differentiates:
            return _outcome(problem, inputs), []
        gradients, outcome = jax.grad(of_wanted, has_aux=True)([inputs[number] for number in problem.wanted])
        return outcome, [gradient.conj() for gradient in gradients]  # torch's convention for complex ones

    return jax.jit(solve)


def _outcome(problem: Problem, inputs: list[Array]) -> Outcome:
    piece: Piece = jax.tree.unflatten(problem.piece, [inputs[number] for number in problem.piece_inputs])
    sites = [site and site._replace(rows=_words(site.rows)) for site in piece.sites]
    piece = piece._replace(sites=sites, shared=piece.shared._replace(seed=_words(piece.shared.seed)))
    plan, loss = problem.plan, problem.loss
    if loss is not None:
        plan = plan._replace(loss=lambda *scores: loss(inputs, jax.tree.leaves(scores)))
    return evaluate(xp, [ReplayedCritic(runs, inputs) for runs in problem.runs], plan, piece)


def _words(array: Array | None) -> Array | None:
    """torch holds its 32-bit words in int64."""
    return None if array is None else array.astype(jnp.uint32)
