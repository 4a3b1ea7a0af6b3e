"""What an engine is, and the steps that all of them share."""

import contextlib
from collections.abc import Callable, Sequence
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
from purepen._torch.forward.choice import as_a_pass
from purepen._torch.run import Passes, Run
from purepen._torch.split.interaction import advance_as_whole_batch
from purepen._torch.state.stand_ins import leaf_for


class Result(NamedTuple):
    """The objective's value and constants, and its gradient by `leaves`."""

    value: Array
    aux: Tree
    leaves: Sequence[Tensor] = ()
    pullback: Pullback = Stored([])


class Engine(Protocol):
    def __call__(self, run: Run, problem: Problem, /, *, differentiates: bool) -> Result:
        """Solve a problem that has no chunks. A scalar's gradient is taken at once, so no graph is left."""


def on_leaves(run: Run, problem: Problem, *, only_scalars: bool = False) -> tuple[Run, Problem]:
    """With a leaf for each trainable input, so that the call's graph ends there."""
    batches, scalars = [] if only_scalars else problem.batches, problem.scalars
    inputs: list[Array] = [scalars.weight, *scalars.spreads, *scalars.constants]
    for batch in batches:
        inputs += [*batch.x, *batch.toward, *batch.alpha, *batch.masks, *batch.arrays, *batch.noise]
    is_owed = run.stand_ins.asked is None
    if not (trainable := dict.fromkeys(filter(xp.is_trainable, inputs))):
        return run, problem
    leaves = {id(value): leaf_for(value, requires_grad=is_owed) for value in trainable}
    batches, scalars = xp.tree_map(lambda value: leaves.get(id(value), value), (batches, scalars))
    run = run.bound(run.stand_ins, run.route)
    run.inputs = list(leaves.values())
    run.stand_ins.origins.update(zip(run.inputs, trainable, strict=True) if is_owed else ())
    return run, problem._replace(batches=problem.batches if only_scalars else batches, scalars=scalars)


def block_for(run: Run, problem: Problem) -> Run:
    """The block in which an engine solves the problem. A chunk leaves the state to the whole batch."""
    if isinstance(problem.objective, Chunk):
        return run.block(Passes.TRIAL)
    return run.block(Passes.ORDINARY if problem.objective.advances_state else Passes.PURE)


def run_objective(
    run: Run,
    problem: Problem,
    make_critic: Callable[[Run, Evaluation, Method], Critic],
    wrap: Callable[[Function], Function] | None = None,
) -> tuple[Array, Tree]:
    """Within `block_for`. `wrap` goes around each of the user's functions but the critic."""
    is_vmapped = problem.is_split and run.passes is not Passes.TRIAL
    with run.block(Passes.TRIAL) if is_vmapped else contextlib.nullcontext(run) as inner:
        critics = [make_critic(inner, evaluation, problem.method) for evaluation in problem.evaluations]
        results = measure(xp, critics, problem)
    return reduced(run, problem, results, wrap)


def reduced(
    run: Run, problem: Problem, results: Results, wrap: Callable[[Function], Function] | None = None
) -> tuple[Array, Tree]:
    objective = problem.objective
    if problem.is_split and run.passes is not Passes.TRIAL:
        advance_as_whole_batch(run, problem)

    def watched(function: Function) -> Function:
        # Copies of a whole output would hide that one of its tensors was computed from another.
        takes_scores = getattr(function, "name", "") == "loss" and not objective.shows_gradients
        function = as_a_pass(run, function, guards_scores=takes_scores)
        return function if wrap is None else wrap(function)

    return objective.with_functions(watched).reduce(xp, results, problem.scalars)
