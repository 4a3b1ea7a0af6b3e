"""`backend="jax"` for a torch critic: record its forward passes, and let JAX do all the rest.

The shared formulas run twice. In torch they lead the critic to its points and are otherwise discarded; in
JAX they run on the recordings, and give the value and both derivatives.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from purepen._calling import Caller, Scores, each
from purepen._errors import no_path
from purepen._oracle.devices import start_jax, to_jax
from purepen._oracle.record import record
from purepen._oracle.solver import Problem, Replayed, solver
from purepen._pieces import Piece, evaluate
from purepen._readings import Seeds
from purepen._torch import arrays as xp
from purepen._torch.call import Call, Solution, critics_for
from purepen._torch.critics import FuncCritic
from purepen._torch.isolation import Buffers


class Inputs:
    """The tensors that JAX is given, each once."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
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


class RecordingCritic(FuncCritic):
    """Under `method="vmap"` it records the vmapped critic, whose sum gives each sample's gradient."""

    def __init__(self, call: Call, inputs: Inputs, caller: Caller, buffers: Buffers) -> None:
        super().__init__(call.sandbox, caller, call.request.method, buffers)
        self.inputs = inputs
        self.runs: list[Replayed] = []

    def scores(self, x: list[Tensor], arrays: list[Tensor]) -> Scores:
        replayed, scores, connected = self.inputs.recorded(
            lambda x: self.by_method(self.forward, x, arrays), x
        )
        if not connected:
            raise no_path()
        self.runs.append(replayed)
        return scores

    def gradients(
        self, x: list[Tensor], arrays: list[Tensor], seeds: Seeds | None
    ) -> tuple[Scores, list[Tensor]]:
        return self.scores(x, arrays), x


def solve(call: Call, piece: Piece, differentiates: bool) -> Solution:
    start_jax()
    plan, inputs = call.job.plan, Inputs()
    critics, buffers = critics_for(plan, call.job.callers, functools.partial(RecordingCritic, call, inputs))
    losses: list[Replayed] = []

    def recording_loss(real: Scores, fake: Scores) -> Any:
        loss = call.sandbox.watched(call.request.loss, frozen=not piece.last)
        flat, structure = jax.tree.flatten((real, fake))
        replayed, value, _ = inputs.recorded(lambda flat: loss(*jax.tree.unflatten(structure, flat)), flat)
        losses.append(replayed)
        return value

    # The fused attention kernels draw their dropout where no recording can see it.
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        evaluate(xp, critics, plan._replace(loss=recording_loss) if callable(plan.loss) else plan, piece)

    numbers = jax.tree.leaves(piece._replace(last=None))  # type: ignore[arg-type]
    problem = Problem(
        plan=plan._replace(loss=None) if losses else plan,
        loss=losses[0] if losses else None,
        runs=tuple(tuple(critic.runs) for critic in critics),
        piece=jax.tree.structure(piece._replace(last=None)),  # type: ignore[arg-type]
        piece_inputs=tuple(inputs.number(xp.as_tensor(leaf, call.device)) for leaf in numbers),
        wanted=tuple(n for n, tensor in enumerate(inputs.tensors) if differentiates and tensor.requires_grad),
    )
    # torch lets an op mix in CPU scalars and indices; one jitted function takes one device.
    arrays = [to_jax(tensor.to(call.device)) for tensor in inputs.tensors]
    wanted = [inputs.tensors[number] for number in problem.wanted]
    call.sources.adopt_tensors(wanted)

    at_once = bool(wanted) and plan.reduction == "mean"
    outcome, known = _run(solver(problem, at_once), arrays, None)

    def pull(cotangent: Tensor | None, again: bool) -> list[Tensor | None]:
        if not wanted:
            return []
        found = known if cotangent is None else _run(solver(problem, True), arrays, to_jax(cotangent))[1]
        by_leaf = {id(leaf): gradient.to(leaf.device) for leaf, gradient in zip(wanted, found, strict=True)}
        return [by_leaf.get(id(leaf)) for leaf in call.sources.leaves]

    return Solution(outcome, pull, call.sandbox.named_buffers(buffers) if plan.goal == "critic-loss" else {})


def _run(fn: Callable[..., Any], *args: Any) -> Any:
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        # Copied, since the caller may change them in place and JAX may return one buffer twice.
        return jax.tree.map(lambda array: torch.from_dlpack(array).clone(), fn(*args))
