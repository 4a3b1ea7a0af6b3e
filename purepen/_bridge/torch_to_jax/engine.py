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
from purepen._core.errors import no_path
from purepen._core.evaluation import Cotangent, Evaluation, Output, Term, each
from purepen._core.objectives import Objective
from purepen._core.options import Function, Method
from purepen._core.problem import Problem
from purepen._core.trees import arrays_in, inexact_in, with_arrays, with_inexact
from purepen._torch import arrays as xp
from purepen._torch import graph, zeros
from purepen._torch.attach import Pullback
from purepen._torch.critics import TorchCritic
from purepen._torch.engines.engine import Result, run_objective
from purepen._torch.sandbox.leaves import Gradients, Leaves
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.state import State

T = TypeVar("T")


class Inputs:
    """The tensors that JAX is given, each once, and the recordings that read them.

    `reached` holds the ids of the leaves to which autograd would give a gradient, even if it is zero.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self.runs: list[list[Replayed]] = []
        self.functions: list[Replayed] = []
        self.reached: set[int] = set()
        self._numbers: dict[int, int] = {}

    def number(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]

    def in_jax(self) -> list[jax.Array]:
        """torch lets an op mix in CPU scalars and indices; one jitted function takes one device."""
        return [to_jax(tensor.to(self.device)) for tensor in self.tensors]

    def recorded(
        self, fn: Callable[[list[Tensor]], Tree], x: Sequence[Tensor]
    ) -> tuple[Replayed, Tree, bool]:
        """How to replay `fn`, its result at `x`, and whether that depends on `x`."""
        tracked = [tensor.detach().requires_grad_() for tensor in x]
        results = []

        def run() -> list[Tensor]:
            results.append(fn(tracked))
            return arrays_in(xp, results[0])

        with torch.enable_grad():
            recording = record(run, tracked)
        captured = tuple(map(self.number, recording.captured))
        result = with_arrays(xp, results[0], iter(recording.outputs))
        return Replayed(recording.program, captured, structure_of(result)), result, recording.connected


class RecordingCritic(TorchCritic):
    """Under `method="vmap"` it records the vmapped critic, whose sum gives each sample's gradient."""

    def __init__(
        self,
        inputs: Inputs,
        objective: Objective,
        sandbox: Sandbox,
        evaluation: Evaluation,
        method: Method,
        state: State,
    ) -> None:
        super().__init__(sandbox, evaluation, method, state)
        self.inputs, self.objective, self.runs = inputs, objective, list[Replayed]()
        inputs.runs.append(self.runs)

    def output(self, x: list[Tensor], arrays: list[Tensor], *, only_gradient: bool = False) -> Output:
        def forward(x: list[Tensor]) -> Output:
            output = self.by_method(self.forward, x, arrays)
            scores = each(output.scores)
            nodes = (
                zeros.behind_gradient(scores, x, zeros.by_formula)
                if only_gradient
                else graph.nodes_behind(scores)
            )
            self.inputs.reached.update(map(id, graph.leaves_among(nodes)))
            return output

        replayed, output, connected = self.inputs.recorded(forward, x)
        if not connected:
            raise no_path()
        self.runs.append(replayed)
        return output

    def differentiate(
        self, term: Term[T], x: list[Tensor], arrays: list[Tensor], cotangent: Cotangent | None = None
    ) -> T:
        """`x` can stand for its gradient, unless the user's function is to see that and perhaps branch."""
        is_scored = self.objective.has_loss and self.evaluation.place in self.objective.scored
        output = self.output(x, arrays, only_gradient=not is_scored)
        if self.objective.shows_gradients:
            x = _run(input_gradients, self.runs[-1], self.inputs.in_jax(), list(map(to_jax, x)))
        return term(x, output)


def solve(
    sandbox: Sandbox, leaves: Leaves, problem: Problem, *, differentiates: bool
) -> tuple[Result, Pullback]:
    start_jax()
    inputs = Inputs(device := problem.data.device)

    def recording(function: Function) -> Function:
        def recorded(*args: Tree) -> Tree:
            replayed, result, _ = inputs.recorded(
                lambda floats: function(*with_inexact(xp, args, floats)), inexact_in(xp, args)
            )
            inputs.functions.append(replayed)
            return result

        return recorded

    critic = functools.partial(RecordingCritic, inputs, problem.objective)
    with torch.no_grad(), PlainAttention():
        by_torch = run_objective(sandbox, problem, critic, recording)

    numbers, structure = jax.tree.flatten((problem.batches, problem.scalars))
    recorded = Recorded(
        objective=problem.objective.with_functions(lambda function: id),
        places=tuple(evaluation.place for evaluation in problem.evaluations),
        runs=tuple(map(tuple, inputs.runs)),
        functions=tuple(inputs.functions),
        structure=structure,
        arrays=tuple(inputs.number(xp.as_tensor(number, device)) for number in numbers),
        wanted=tuple(n for n, tensor in enumerate(inputs.tensors) if differentiates and tensor.requires_grad),
    )
    arrays = inputs.in_jax()
    wanted = [inputs.tensors[number] for number in recorded.wanted]
    leaves.adopt(wanted)

    at_once = bool(wanted) and problem.objective.reduction == "mean"
    found, known = _run(solver(recorded, differentiates=at_once), arrays, None)
    value, aux = with_arrays(xp, by_torch[:2], iter(jax.tree.leaves(found)))

    def pullback(cotangent: Tensor | None, *, again: bool) -> Gradients:
        if not wanted:
            return []
        found = known
        if cotangent is not None:
            found = _run(solver(recorded, differentiates=True), arrays, to_jax(cotangent))[1]
        # JAX has only zeros, where autograd has None as well.
        pairs = [
            (leaf, g) for leaf, g in zip(wanted, found, strict=True) if id(leaf) in inputs.reached or g.any()
        ]
        by_leaf = {id(leaf): gradient.to(leaf.device) for leaf, gradient in pairs}
        return [by_leaf.get(id(leaf)) for leaf in leaves.tensors]

    return Result(value, aux, by_torch.state), pullback


def _run(fn: Function, *args: Tree) -> Tree:
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        return jax.tree.map(to_torch, fn(*args))
