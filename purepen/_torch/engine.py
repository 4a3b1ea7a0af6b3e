"""What an engine is, and the steps that all of them share."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from purepen._core.arrays import Array, Tree
from purepen._core.evaluate import Chunk, measure
from purepen._core.evaluation import Critic, Evaluation
from purepen._core.objectives import Results
from purepen._core.options import Function, Method
from purepen._core.problem import Problem
from purepen._torch import arrays as xp
from purepen._torch.attach import Pullback, Stored
from purepen._torch.attempt import Attempt, Passes
from purepen._torch.compat import private
from purepen._torch.forward.choice import as_a_pass
from purepen._torch.split.interaction import advance_as_whole_batch
from purepen._torch.state.stand_ins import leaf_for


class Result(NamedTuple):
    """The objective's value and constants, and its gradient by `leaves`."""

    value: Array
    aux: Tree
    leaves: Sequence[Tensor] = ()
    pullback: Pullback = Stored([])


class Engine(Protocol):
    def __call__(self, attempt: Attempt, problem: Problem, /, *, differentiates: bool) -> Result:
        """Solve a problem that has no chunks. A scalar's gradient is taken at once, so no graph is left."""


def on_leaves(attempt: Attempt, problem: Problem, *, only_scalars: bool = False) -> tuple[Attempt, Problem]:
    """The problem with a leaf for each trainable input, so that the call's graph ends there."""
    batches, scalars = [] if only_scalars else problem.batches, problem.scalars
    inputs: list[Array] = [scalars.weight, *scalars.spreads, *scalars.constants]
    for batch in batches:
        inputs += [*batch.x, *batch.toward, *batch.alpha, *batch.masks, *batch.arrays, *batch.noise]
    is_owed = attempt.stand_ins.asked is None
    if not (trainable := dict.fromkeys(filter(xp.is_trainable, inputs))):
        return attempt, problem
    leaves = {id(value): leaf_for(value, requires_grad=is_owed) for value in trainable}
    batches, scalars = xp.tree_map(lambda value: leaves.get(id(value), value), (batches, scalars))
    attempt = attempt.bound(attempt.stand_ins, attempt.route)
    attempt.inputs = list(leaves.values())
    attempt.stand_ins.origins.update(zip(attempt.inputs, trainable, strict=True) if is_owed else ())
    return attempt, problem._replace(batches=problem.batches if only_scalars else batches, scalars=scalars)


def has_hooked_input(problem: Problem, origins: Mapping[Tensor, Tensor]) -> bool:
    """Whether an input gradient is taken by a tensor of the caller's that has a hook, which may change it."""
    objective = problem.objective
    return objective.takes_input_gradient and any(
        private.hooks_of(origins.get(x, x))
        for evaluation, batch in zip(problem.evaluations, problem.batches, strict=True)
        if evaluation.place in objective.penalised and evaluation.place in ("real", "fake")
        for x in batch.x
    )


def block_for(attempt: Attempt, problem: Problem) -> Attempt:
    """The block in which an engine solves the problem. A chunk leaves the state to the whole batch."""
    if isinstance(problem.objective, Chunk):
        return attempt.block(Passes.TRIAL)
    return attempt.block(Passes.ORDINARY if problem.objective.advances_state else Passes.PURE)


def run_objective(
    attempt: Attempt,
    problem: Problem,
    make_critic: Callable[[Attempt, Evaluation, Method], Critic],
    wrap: Callable[[Function], Function] | None = None,
) -> tuple[Array, Tree]:
    """The objective's value and `aux`, within `block_for`. `wrap` goes around the user's losses."""
    is_vmapped = problem.is_split and attempt.passes is not Passes.TRIAL
    with attempt.block(Passes.TRIAL) if is_vmapped else contextlib.nullcontext(attempt) as inner:
        critics = [make_critic(inner, evaluation, problem.method) for evaluation in problem.evaluations]
        results = measure(xp, critics, problem)
    return reduced(attempt, problem, results, wrap)


def reduced(
    attempt: Attempt, problem: Problem, results: Results, wrap: Callable[[Function], Function] | None = None
) -> tuple[Array, Tree]:
    objective = problem.objective
    if problem.is_split and attempt.passes is not Passes.TRIAL:
        advance_as_whole_batch(attempt, problem)

    def watched(function: Function) -> Function:
        # Copies of a whole output would hide that one of its tensors was computed from another.
        takes_scores = getattr(function, "name", "") == "loss" and not objective.shows_gradients
        function = as_a_pass(attempt, function, guards_scores=takes_scores)
        return function if wrap is None else wrap(function)

    return objective.with_functions(watched).reduce(xp, results, problem.scalars)
