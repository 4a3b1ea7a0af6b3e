"""`backend="jax"` for a torch critic: record its forward passes, and let JAX do all the rest.

The shared formulas run twice. In torch they lead the critic to its points and are otherwise discarded; in
JAX they run on the recordings, and give the value and both derivatives.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import torch
from torch import Tensor

from purepen._bridge.dlpack import start_jax, to_jax, to_torch
from purepen._bridge.torch_to_jax.functions import PlainAttention
from purepen._bridge.torch_to_jax.record import record
from purepen._bridge.torch_to_jax.solver import Recorded, Replayed, input_gradients, solver, structure_of
from purepen._core.arrays import Tree
from purepen._core.errors import UnsupportedCritic, no_path
from purepen._core.evaluation import Cotangent, Evaluation, Output, Place, Term, each
from purepen._core.objectives import Objective
from purepen._core.options import Function, Method
from purepen._core.problem import Problem
from purepen._core.trees import arrays_in, inexact_in, with_arrays, with_inexact
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.attach import Stored
from purepen._torch.attempt import Attempt
from purepen._torch.backward import zeros
from purepen._torch.backward.leaves import Leaves
from purepen._torch.backward.second import sealed
from purepen._torch.compat import private
from purepen._torch.critics import TorchCritic
from purepen._torch.engine import Result, block_for, run_objective
from purepen._torch.state import stored

T = TypeVar("T")


class Inputs:
    """The tensors that JAX is given, and the recordings that read them.

    Attributes:
        values: Those of each of `tensors`. One that changes is given again.
        reached: The nodes to which autograd would give a gradient, even if it is zero.
        places: Those at which it would give one to the critic's data.
    """

    def __init__(self, attempt: Attempt) -> None:
        self.device = attempt.generators.device
        self.tensors: list[Tensor] = []
        self.values: list[Tensor] = []
        self.runs: list[list[Replayed]] = []
        self.functions: list[Replayed] = []
        self.leaves, self.reached = Leaves(attempt.first_node), set[private.Node]()
        self.places = set[Place]()
        self._numbers: dict[tuple[int, int], int] = {}

    def number(self, tensor: Tensor) -> int:
        if (key := (id(tensor), private.version(tensor))) not in self._numbers:
            self._numbers[key] = len(self.tensors)
            self.tensors.append(tensor)
            self.values.append(tensor.detach().clone())
        return self._numbers[key]

    def in_jax(self) -> list[jax.Array]:
        """torch lets an op mix in CPU scalars and indices; one jitted function takes one device."""
        return [to_jax(tensor.to(self.device)) for tensor in self.values]

    def recorded(
        self, fn: Callable[[list[Tensor]], Tree], x: Sequence[Tensor]
    ) -> tuple[Replayed, Tree, bool]:
        """How to replay `fn`, its result at `x`, and whether that depends on `x`."""
        tracked = [tensor.detach().requires_grad_() for tensor in x]
        results = []

        def once() -> list[Tensor]:
            results.append(fn(tracked))
            return arrays_in(xp, results[0])

        with torch.enable_grad():
            recording = record(once, tracked)
        captured = tuple(map(self.number, recording.captured))
        result = with_arrays(xp, results[0], iter(recording.outputs))
        return Replayed(recording.program, captured, structure_of(result)), result, recording.connected


class RecordingCritic(TorchCritic):
    """A critic whose passes are recorded. Under `method="vmap"`, the vmapped critic is."""

    def __init__(
        self, inputs: Inputs, objective: Objective, attempt: Attempt, evaluation: Evaluation, method: Method
    ) -> None:
        super().__init__(attempt, evaluation, method)
        self.inputs, self.objective, self.runs = inputs, objective, list[Replayed]()
        inputs.runs.append(self.runs)

    def output(self, x: list[Tensor], arrays: list[Tensor]) -> Output:
        return self._recorded(x, arrays, only_gradient=False)[0]

    def _recorded(self, x: list[Tensor], arrays: list[Tensor], *, only_gradient: bool) -> tuple[Output, bool]:
        def forward(x: list[Tensor]) -> Output:
            stored.close_leaves(x if self.attempt.inputs else ())  # the data may be owed a gradient
            output = TorchCritic.output(self, x, arrays)
            part = self.inputs.leaves.read(each(output.scores))
            edges, reached = part.edges(x), self.inputs.reached
            reached.update(zeros.behind_gradient(part, edges) if only_gradient else part.ends)
            if not reached.isdisjoint(edges):
                self.inputs.places.add(self.evaluation.place)
            return output

        replayed, output, connected = self.inputs.recorded(forward, x)
        self.runs.append(replayed)
        return output, connected

    def differentiate(
        self, term: Term[T], x: list[Tensor], arrays: list[Tensor], cotangent: Cotangent | None = None
    ) -> T:
        """`x` can stand for its gradient, unless the user's function is to see that and perhaps branch."""
        is_scored = self.objective.has_loss and self.evaluation.place in self.objective.scored
        output, connected = self._recorded(x, arrays, only_gradient=not is_scored)
        if not connected:
            raise no_path()
        if self.objective.shows_gradients:
            x = _run(input_gradients(self.runs[-1]), self.inputs.in_jax(), list(map(to_jax, x)))
        return term(x, output)


def solve(attempt: Attempt, problem: Problem, *, differentiates: bool) -> Result:
    start_jax()
    with block_for(attempt, problem) as attempt:
        inputs = Inputs(attempt)
        by_torch, recorded = _recorded(attempt, problem, inputs, differentiates=differentiates)
        wanted = [inputs.tensors[number] for number in recorded.wanted]
        inputs.reached.update(graph.edges(filter(xp.is_trainable, _in_formulas(problem, inputs.places))))
        reached = [not inputs.reached.isdisjoint(graph.edges([tensor])) for tensor in wanted]
        sealed(attempt, problem, inputs.leaves)
    arrays = inputs.in_jax()
    at_once = bool(wanted) and problem.objective.reduction == "mean"
    found, known = _run(solver(recorded, differentiates=at_once), arrays, None)
    value, aux = with_arrays(xp, by_torch, iter(jax.tree.leaves(found)))
    leaves = list(dict.fromkeys(wanted))

    def pullback(cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
        found = (
            known
            if cotangent is None
            else _run(solver(recorded, differentiates=True), arrays, to_jax(cotangent))[1]
        )
        totals: dict[Tensor, Tensor | None] = dict.fromkeys(leaves)
        for leaf, is_reached, gradient in zip(wanted, reached, found, strict=True):
            if is_reached or gradient.any():  # JAX has only zeros, where autograd has None as well
                old = totals[leaf]
                totals[leaf] = gradient.to(leaf.device) if old is None else old + gradient.to(leaf.device)
        return list(totals.values())

    if wanted and not at_once:
        return Result(value, aux, leaves, pullback)
    return Result(value, aux, leaves, Stored(pullback(None, again=False)))


def _recorded(
    attempt: Attempt, problem: Problem, inputs: Inputs, *, differentiates: bool
) -> tuple[Tree, Recorded]:
    """The objective's result by torch, which has only the right structure, and all that JAX needs."""
    device = problem.data.device

    def recording(function: Function) -> Function:
        def recorded(*args: Tree) -> Tree:
            def of_floats(floats: list[Tensor]) -> Tree:
                stored.close_leaves(floats)
                return function(*with_inexact(xp, args, floats))

            replayed, result, _ = inputs.recorded(of_floats, inexact_in(xp, args))
            inputs.functions.append(replayed)
            return result

        return recorded

    critic = functools.partial(RecordingCritic, inputs, problem.objective)
    with torch.no_grad(), PlainAttention():
        by_torch = run_objective(attempt, problem, critic, recording)

    numbers, structure = jax.tree.flatten((problem.batches, problem.scalars))
    arrays = tuple(inputs.number(xp.as_tensor(number, device)) for number in numbers)
    trainable, asked = [n for n, t in enumerate(inputs.tensors) if t.requires_grad], attempt.stand_ins.asked
    wanted = [n for n in trainable if differentiates and (asked is None or inputs.tensors[n] in asked)]
    attempt.seen.others |= len(wanted) < len(trainable)
    older = [inputs.tensors[n] for n in trainable if n not in wanted and not inputs.tensors[n].is_leaf]
    if asked and not asked.isdisjoint(graph.leaves_among(graph.nodes_behind(older))):
        raise UnsupportedCritic(
            'backend="jax" cannot follow a tensor that was computed from params before the call. Compute it '
            'in critic_fn, or use backend="torch".'
        )
    return by_torch, Recorded(
        objective=problem.objective.with_functions(lambda function: id),
        places=tuple(evaluation.place for evaluation in problem.evaluations),
        runs=tuple(map(tuple, inputs.runs)),
        functions=tuple(inputs.functions),
        structure=structure,
        arrays=arrays,
        wanted=tuple(wanted),
    )


def _in_formulas(problem: Problem, places: set[Place]) -> list[Tree]:
    """What the objective's own formulas would give a gradient, if the data at `places` gets one."""
    found = [problem.scalars.weight] if problem.objective.kind else []
    for evaluation, batch in zip(problem.evaluations, problem.batches, strict=True):
        found += batch.masks
        if evaluation.place in places:
            found += [*batch.x, *batch.toward, *batch.alpha, *batch.noise]
    return found


def _run(fn: Function, *args: Tree) -> Tree:
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        return jax.tree.map(to_torch, fn(*args))
