"""The JAX half of the oracle: the penalty and its gradient, from recorded forward passes."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from purepen._bridge.torch_to_jax.program import AtenProgram
from purepen._bridge.torch_to_jax.replay import replay
from purepen._core.arrays import Structure, Tree
from purepen._core.evaluate import evaluate
from purepen._core.evaluation import Cotangent, Evaluation, Output, Place, Term
from purepen._core.objectives import Objective
from purepen._core.options import Function
from purepen._core.problem import Problem
from purepen._core.trees import Skeleton, inexact_in
from purepen._jax import arrays as xp
from purepen._jax import definition
from purepen._jax.critics import weighted

T = TypeVar("T")
CACHE_SIZE = 64


class Replayed(NamedTuple):
    """A recorded function. `captured` numbers the problem's inputs that it reads."""

    program: AtenProgram
    captured: tuple[int, ...]
    structure: Structure

    def __call__(self, inputs: Sequence[Array], x: Sequence[Array]) -> Tree:
        outputs = replay(self.program, x, [inputs[number] for number in self.captured])
        return jax.tree.unflatten(self.structure, outputs)


def structure_of(result: Tree) -> Structure:
    """The result's structure without the user's Python values, which would have each call compile again."""
    is_skeleton: Callable[[object], bool] = lambda node: isinstance(node, Skeleton)  # noqa: E731
    return jax.tree.structure(
        jax.tree.map(lambda n: None if is_skeleton(n) else 0, result, is_leaf=is_skeleton)
    )


class Recorded(NamedTuple):
    """All that the compiled code depends on. Arrays are referred to by their number among the inputs.

    Attributes:
        runs: The critic's passes, for each of the `places`.
        functions: The user's other functions, in the order in which the objective calls them.
        structure, arrays: The problem's batches and scalars.
        wanted: The inputs that need a gradient.
    """

    objective: Objective
    places: tuple[Place, ...]
    runs: tuple[tuple[Replayed, ...], ...]
    functions: tuple[Replayed, ...]
    structure: Structure
    arrays: tuple[int, ...]
    wanted: tuple[int, ...]


class ReplayedCritic:
    """`purepen._core.evaluation.Critic`. The recordings already hold its extra arguments."""

    def __init__(self, evaluation: Evaluation, runs: Sequence[Replayed], inputs: Sequence[Array]) -> None:
        self.evaluation, self.runs, self.inputs = evaluation, runs, inputs

    def output(self, x: list[Array], arrays: list[Array]) -> Output:
        return self.runs[-1](self.inputs, x)

    def output_pair(
        self, x: list[Array], other: list[Array], arrays: list[Array], *, refuses_half: bool
    ) -> tuple[Output, Output]:
        return self.output(x, arrays), self.runs[0](self.inputs, other)

    def differentiate(
        self, term: Term[T], x: list[Array], arrays: list[Array], cotangent: Cotangent | None = None
    ) -> T:
        return term(*definition.input_gradient(weighted(self.output, cotangent), x, arrays))


def _compiled(function: Function, runs: Iterable[Replayed]) -> Function:
    """An unrolled loop, such as an RNN, runs op by op: XLA takes minutes to compile its fused derivatives."""
    return function if any(run.program.is_unrolled_loop for run in runs) else jax.jit(function)


@functools.lru_cache(CACHE_SIZE)
def input_gradients(replayed: Replayed) -> Callable[..., list[Array]]:
    """A function from the inputs and the data to the gradients of that pass's summed scores."""

    def gradients(inputs: Sequence[Array], x: list[Array]) -> list[Array]:
        return definition.input_gradient(weighted(lambda x, _: replayed(inputs, x), None), x, [])[0]

    return _compiled(gradients, [replayed])


@functools.lru_cache(CACHE_SIZE)
def solver(recorded: Recorded, *, differentiates: bool) -> Callable[..., tuple[Tree, list[Array]]]:
    """A function from the inputs and the value's cotangent (None for one) to the result and the gradients."""

    def solve(inputs: list[Array], cotangent: Array | None) -> tuple[Tree, list[Array]]:
        def of_wanted(wanted: list[Array]) -> tuple[Array, Tree]:
            chosen = dict(zip(recorded.wanted, wanted, strict=True))
            return _evaluate(recorded, [chosen.get(number, array) for number, array in enumerate(inputs)])

        if not differentiates:
            return _evaluate(recorded, inputs), []
        value, pullback, aux = definition.value_and_pullback(of_wanted, [inputs[n] for n in recorded.wanted])
        (gradients,) = pullback(jnp.ones_like(value) if cotangent is None else cotangent.astype(value.dtype))
        return (value, aux), [g.conj() for g in gradients]  # torch's convention for complex ones

    return _compiled(solve, itertools.chain(*recorded.runs))


def _evaluate(recorded: Recorded, inputs: list[Array]) -> tuple[Array, Tree]:
    functions = iter(recorded.functions)

    def replayed(placeholder: Function) -> Function:
        return lambda *args: next(functions)(inputs, inexact_in(xp, args))

    batches, scalars = jax.tree.unflatten(recorded.structure, [inputs[number] for number in recorded.arrays])
    objective = recorded.objective.with_functions(replayed)
    problem = Problem(
        objective,
        [Evaluation(place, pack=objective.pack) for place in recorded.places],
        [batch._replace(rows=_words(batch.rows)) for batch in batches],
        scalars._replace(seed=_words(scalars.seed)),
        method="batch",
        chunk_size=None,
    )
    critics = [ReplayedCritic(*pair, inputs) for pair in zip(problem.evaluations, recorded.runs, strict=True)]
    return evaluate(xp, critics, problem)


def _words(array: Array | None) -> Array | None:
    """torch holds its 32-bit words in int64."""
    return None if array is None else array.astype(jnp.uint32)
