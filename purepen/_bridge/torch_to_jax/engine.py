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
from purepen._bridge.torch_to_jax.solver import Recorded, Replayed, solver
from purepen._core.arrays import Tree
from purepen._core.errors import no_path
from purepen._core.evaluation import Cotangent, Evaluation, Scores, Term, each
from purepen._core.options import Function, Method
from purepen._core.problem import Problem
from purepen._torch import arrays as xp
from purepen._torch.attach import Pullback
from purepen._torch.critics import TorchCritic
from purepen._torch.engines.engine import Result, run_objective
from purepen._torch.sandbox.leaves import Gradients, Leaves
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.tensors import State

T = TypeVar("T")


class Inputs:
    """The tensors that JAX is given, each once, and the recordings that read them."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.runs: list[list[Replayed]] = []
        self.functions: list[Replayed] = []
        self._numbers: dict[int, int] = {}

    def number(self, tensor: Tensor) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]

    def recorded(
        self, fn: Callable[[list[Tensor]], Scores], x: Sequence[Tensor]
    ) -> tuple[Replayed, Scores, bool]:
        """How to replay `fn`, its result at `x`, and whether that depends on `x`."""
        tracked = [tensor.detach().requires_grad_() for tensor in x]
        results = []

        def run() -> list[Tensor]:
            results.append(fn(tracked))
            return each(results[0])

        with torch.enable_grad():
            recording = record(run, tracked)
        is_list = isinstance(results[0], list)
        replayed = Replayed(recording.program, tuple(map(self.number, recording.captured)), is_list)
        return replayed, recording.outputs if is_list else recording.outputs[0], recording.connected


class RecordingCritic(TorchCritic):
    """Under `method="vmap"` it records the vmapped critic, whose sum gives each sample's gradient."""

    def __init__(
        self, inputs: Inputs, sandbox: Sandbox, evaluation: Evaluation, method: Method, state: State
    ) -> None:
        super().__init__(sandbox, evaluation, method, state)
        self.inputs, self.runs = inputs, list[Replayed]()
        inputs.runs.append(self.runs)

    def scores(self, x: list[Tensor], arrays: list[Tensor]) -> Scores:
        replayed, scores, connected = self.inputs.recorded(
            lambda x: self.by_method(self.forward, x, arrays), x
        )
        if not connected:
            raise no_path()
        self.runs.append(replayed)
        return scores

    def differentiate(
        self, term: Term[T], x: list[Tensor], arrays: list[Tensor], cotangent: Cotangent | None = None
    ) -> T:
        return term(x, self.scores(x, arrays))


def solve(
    sandbox: Sandbox, leaves: Leaves, problem: Problem, *, differentiates: bool
) -> tuple[Result, Pullback]:
    start_jax()
    inputs, device = Inputs(), problem.data.device

    def recording(function: Function) -> Function:
        def recorded(*args: Tree) -> Tensor:
            flat, structure = jax.tree.flatten(args)
            replayed, value, _ = inputs.recorded(
                lambda flat: function(*jax.tree.unflatten(structure, flat)), flat
            )
            inputs.functions.append(replayed)
            return value

        return recorded

    with torch.no_grad(), PlainAttention():
        buffers = run_objective(
            sandbox, problem, functools.partial(RecordingCritic, inputs), recording
        ).buffers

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
    # torch lets an op mix in CPU scalars and indices; one jitted function takes one device.
    arrays = [to_jax(tensor.to(device)) for tensor in inputs.tensors]
    wanted = [inputs.tensors[number] for number in recorded.wanted]
    leaves.adopt(wanted)

    at_once = bool(wanted) and problem.objective.reduction == "mean"
    (value, aux), known = _run(solver(recorded, differentiates=at_once), arrays, None)

    def pullback(cotangent: Tensor | None, *, again: bool) -> Gradients:
        if not wanted:
            return []
        found = known
        if cotangent is not None:
            found = _run(solver(recorded, differentiates=True), arrays, to_jax(cotangent))[1]
        by_leaf = {id(leaf): gradient.to(leaf.device) for leaf, gradient in zip(wanted, found, strict=True)}
        return [by_leaf.get(id(leaf)) for leaf in leaves.tensors]

    return Result(value, aux, buffers), pullback


def _run(fn: Function, *args: Tree) -> Tree:
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        return jax.tree.map(to_torch, fn(*args))
