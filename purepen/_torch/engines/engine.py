"""What an engine is."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from purepen._core.arrays import Array, Tree
from purepen._core.evaluate import evaluate
from purepen._core.evaluation import Critic, Evaluation
from purepen._core.options import Function, Method
from purepen._core.problem import Problem
from purepen._torch import arrays as xp
from purepen._torch.attach import Pullback
from purepen._torch.sandbox.leaves import Leaves
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.state import State


class Result(NamedTuple):
    """The objective's value and constants and, of a whole batch, the state after real and then fake."""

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
    """`evaluate` in the sandbox, with `wrap` around each of the user's functions but the critic."""
    state = State()
    critics: Sequence[Critic] = [
        make_critic(sandbox, evaluation, problem.method, state if evaluation.advances_state else State())
        for evaluation in problem.evaluations
    ]
    objective = problem.objective.with_functions(lambda function: wrap(sandbox.watched(function, state)))
    value, aux = evaluate(xp, critics, problem._replace(objective=objective))
    return Result(value, aux, state if objective.reports_state and not problem.is_split else State())
