"""What an engine is."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from purepen._core.arrays import Array, Tree
from purepen._core.evaluate import measure
from purepen._core.evaluation import Critic, Evaluation
from purepen._core.objectives import Results
from purepen._core.options import Function, Method
from purepen._core.problem import Problem
from purepen._torch import arrays as xp
from purepen._torch.attach import Pullback
from purepen._torch.interaction import state_of_whole_batch
from purepen._torch.sandbox import stashes
from purepen._torch.sandbox.leaves import Leaves
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.state import State


class Result(NamedTuple):
    """The objective's value and constants and, of a whole batch, the state that it leaves."""

    value: Array
    aux: Tree
    state: State


class Engine(Protocol):
    def __call__(
        self, sandbox: Sandbox, leaves: Leaves, problem: Problem, /, *, differentiates: bool
    ) -> tuple[Result, Pullback]:
        """Solve a problem that has no chunks. The pullback will be called only if it `differentiates`."""


def run_objective(
    sandbox: Sandbox,
    problem: Problem,
    make_critic: Callable[[Sandbox, Evaluation, Method, State], Critic],
    wrap: Callable[[Function], Function] = lambda function: function,
) -> Result:
    """The objective in the sandbox, with `wrap` around each of the user's functions but the critic."""
    state = State()
    critics = [make_critic(sandbox, evaluation, problem.method, state) for evaluation in problem.evaluations]
    results = measure(xp, critics, problem)
    if problem.is_split:
        sandbox.seen.stash = sandbox.seen.stash or stashes.unused_loss(state)
    return reduced(sandbox, problem, results, None if problem.is_split else state, wrap)


def reduced(
    sandbox: Sandbox,
    problem: Problem,
    results: Results,
    state: State | None = None,
    wrap: Callable[[Function], Function] = lambda function: function,
) -> Result:
    """`state` is what the passes left. For a split batch it is found anew, if a function is to see it."""
    objective = problem.objective
    if state is None:
        state = state_of_whole_batch(sandbox, problem) if objective.functions else State()
    objective = objective.with_functions(
        lambda function: wrap(sandbox.watched(function, state, guards_scores=not objective.shows_gradients))
    )
    value, aux = objective.reduce(xp, results, problem.scalars)
    sandbox.seen.stash = sandbox.seen.stash or stashes.unused_loss(state)
    return Result(value, aux, state if objective.advances_state else State())
