"""The engine on one of Dynamo's graphs, as a pure function of that graph's inputs: compiled, and checked."""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from purepen._core.arrays import Tree
from purepen._core.errors import warn
from purepen._core.objectives import OnPacked
from purepen._core.problem import Problem
from purepen._core.trees import arrays_in, with_arrays
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.arrays import HALF, Argument
from purepen._torch.call import by_autograd
from purepen._torch.compat import dynamo, messages, private
from purepen._torch.compiled import tracing
from purepen._torch.compiled.refusals import refused
from purepen._torch.compiled.replay import Replay, Stretches
from purepen._torch.loss_derivatives import refuse_to_compile
from purepen._torch.parameters import Parameters
from purepen._torch.plan import Again, Plan
from purepen._torch.random.generators import Generators, rewound
from purepen._torch.run import Run
from purepen._torch.settings import NO_CHANGE, Settings, autocast_off, ensuring
from purepen._torch.state.modules import Modules
from purepen._torch.state.stored import spent
from purepen._torch.state.witness import Witness

# Relative. Another order of summation moves a few activations across their kinks, so it cannot be tight.
_ALLOWED, _ALLOWED_IN_HALF = 1e-2, 0.2


class Made(enum.Enum):
    CONSTANT = enum.auto()
    DIFFERENTIABLE = enum.auto()


class Layout(NamedTuple):
    """What a program's results are, in their order. Its inputs are known by their positions.

    Attributes:
        leaves: The inputs that get a gradient.
        result: The objective's value and what comes beside it, with a zero for each tensor.
        written: The inputs that get new values, each with whether autograd would count that write.
        outputs: For each of the captured graph's own outputs, the input that it is, or else `Made`.
    """

    leaves: list[int]
    result: Tree
    written: list[tuple[int, bool]]
    outputs: list[int | Made]


class Solution(NamedTuple):
    """Of one call. `outputs` are the captured graph's own, for the side effects of Dynamo's code."""

    value: Tensor
    aux: Tree
    leaves: list[Tensor]
    gradients: list[Tensor | None]
    outputs: list[Argument]


@dataclasses.dataclass
class Findings:
    """What an eager call would have learnt by running the critic.

    Attributes:
        reached: The inputs behind the critic's outputs.
    """

    draws: bool = False
    batch_norm: bool = False
    statistics: bool = False
    reached: Sequence[int] = ()


class Program:
    """It is made within Dynamo's backend, so that whatever it assumes of a size is guarded.

    A gradient that `is_deferred` takes the value's cotangent as a last input. No tensor is kept alive.
    """

    def __init__(
        self, module: GraphModule, inputs: list[Argument], run: Run, problem: Problem, *, differentiates: bool
    ) -> None:
        self._stretches, self._differentiates = Stretches.of(module), differentiates
        refuse_to_compile(module, self._stretches.by_name, inputs)
        self._route, self._plan, self.device = run.route, Plan(float16=run.plan.float16), problem.data.device
        self._problem = problem._replace(
            objective=problem.objective.with_functions(lambda function: OnPacked(function.name, id)),  # type: ignore[attr-defined]
            evaluations=[dataclasses.replace(e, arguments=None, score=None) for e in problem.evaluations],
            batches=[],
            scalars=None,  # type: ignore[arg-type]
        )
        self._tracked = list(map(xp.is_trainable, inputs))
        self.is_deferred = differentiates and problem.objective.reduction == "none"
        self.findings, self._written = Findings(), set[int]()

        inputs = list(map(dynamo.hint, inputs))
        inputs += [self.ones(problem)] if self.is_deferred else []
        self._rehearse(inputs)
        try:
            traced = tracing.traced(self._uncompiled, fakes := self._fakes(is_fixed=False), inputs)
        except RuntimeError as error:
            if not messages.is_about_a_symbol(error):
                raise
            traced = tracing.traced(self._uncompiled, fakes := self._fakes(is_fixed=True), inputs)
        self._code = tracing.by_inductor(traced, fakes, self.device, draws=self.findings.draws)
        self._unchecked = 2 if tracing.is_symbolic(fakes) else 1
        self._checked_at: list[object] = []

    def _fakes(self, *, is_fixed: bool) -> list[Argument]:
        fakes = tracing.fakes_for(self._stretches.module, is_fixed=is_fixed)
        if self.is_deferred:
            with dynamo.fake_mode():
                fakes.append(self.ones(Replay(self._stretches, fakes).problem(self._problem)))
        return fakes

    @staticmethod
    def ones(problem: Problem) -> Tensor:
        """A cotangent for one value a sample."""
        return problem.data.new_ones(problem.samples[0], dtype=xp.wide_dtype(problem.data))

    def __call__(self, inputs: Sequence[Argument], *, writes: bool = True) -> Solution:
        """If it `writes`, it overwrites the inputs that the critic would."""
        if self._unchecked:
            self._check(inputs)
        with autocast_off(self.device):
            results = self._code(*inputs)
        leaves, result, written, made = self.layout
        rest = iter(results[len(leaves) :])
        value, aux = with_arrays(xp, result, rest)
        for (number, is_counted), values in zip(written, rest, strict=False):
            if writes:
                (inputs[number].detach() if is_counted else inputs[number].data).copy_(values)
        outputs = [
            inputs[kind]
            if isinstance(kind, int)
            else spent(next(rest))
            if kind is Made.DIFFERENTIABLE
            else next(rest)
            for kind in made
        ]
        return Solution(value, aux, [inputs[n] for n in leaves], list(results[: len(leaves)]), outputs)

    def _rehearse(self, inputs: Sequence[Argument]) -> None:
        """On real values, which the engine's own checks need. A first run shows which inputs are written."""
        tensors = {n: value for n, value in enumerate(inputs) if isinstance(value, Tensor)}
        witness = Witness(within=set(xp.addresses(list(tensors.values()))))
        while True:
            try:
                with rewound(self.device), witness:
                    run, _ = self._solve(inputs, learns=True)
                break
            except Again as again:
                self._plan = self._plan._replace(**{again.args[0]: True})
            finally:
                witness.undo()
        written = set(xp.addresses(list(witness.written.values())))
        self._written = {n for n, tensor in tensors.items() if xp.address(tensor) in written}
        if any(tensors[number].requires_grad for number in self._written):
            raise refused("it overwrites its parameters", "Do that before the call")
        if len(self._written) > len(written) or not written.isdisjoint(self._made_in):
            raise refused("it overwrites a tensor that it also holds a view of", "Hold a clone")
        if run.generators.drew or run.seen.redraws:
            raise refused(
                "it draws at random, and approx-r1 or a difference needs the same draws at each point",
                "Draw before the call and pass the noise in args",
            )

    def _uncompiled(self, *inputs: Argument) -> list[Argument]:
        return self._solve(inputs)[1]

    def _solve(self, inputs: Sequence[Argument], *, learns: bool = False) -> tuple[Run, list[Argument]]:
        cotangent = inputs[-1] if self.is_deferred else None
        inputs = [
            (value.clone() if n in self._written else value.detach().requires_grad_(is_tracked))
            if isinstance(value, Tensor)
            else value
            for n, (value, is_tracked) in enumerate(zip(inputs, self._tracked, strict=False))
        ]
        positions = {value: n for n, value in enumerate(inputs) if isinstance(value, Tensor)}
        replay, settings = Replay(self._stretches, inputs), Settings()
        parameters = Parameters(replay.critic, list(positions), takes_params=True)
        run = Run(parameters, Generators(None, self.device), settings, self._plan, Modules([]))
        run.route, run.inputs = self._route, list(positions)
        written = [inputs[number] for number in sorted(self._written)]

        def solve() -> list[Argument]:
            settings.change()
            result = by_autograd(run, replay.problem(self._problem), differentiates=self._differentiates)
            found = zip(result.leaves, result.pullback(cotangent, again=False), strict=False)
            gradients = {leaf: g.to_dense() for leaf, g in found if g is not None}
            if not all(leaf in positions for leaf in gradients):
                raise refused("a custom Function uses a trainable tensor that it is not given", "Pass it in")
            outputs, leaves = replay.rest(), [tensor for tensor in positions if tensor in gradients]
            self.layout = Layout(
                [positions[leaf] for leaf in leaves],
                xp.tree_map(lambda _: 0, result[:2]),
                [(positions[target], private.version(target) > 0) for target in written],
                [self._kind_of(output, positions) for output in outputs],
            )
            made = [t for t, kind in zip(outputs, self.layout.outputs, strict=True) if isinstance(kind, Made)]
            if learns:
                self._learn(run, replay, made, positions)
            results = *map(gradients.get, leaves), *arrays_in(xp, result[:2]), *written, *made
            return [private.plain(t).detach() if isinstance(t, Tensor) else t for t in results]

        return run, ensuring(solve, settings.restore)

    def _kind_of(self, output: Argument, positions: dict[Tensor, int]) -> int | Made:
        if isinstance(output, Tensor) and output in positions:
            return positions[output]
        return Made.DIFFERENTIABLE if self._differentiates and xp.is_trainable(output) else Made.CONSTANT

    def _learn(
        self, run: Run, replay: Replay, made: Sequence[Argument], positions: dict[Tensor, int]
    ) -> None:
        self._made_in = xp.addresses([output for output in made if isinstance(output, Tensor)])
        behind = graph.leaves_among(graph.nodes_behind(map(private.plain, replay.outputs)))
        self.findings = Findings(
            draws=run.generators.were_used(),
            batch_norm=run.seen.batch_norm,
            statistics=run.seen.statistics,
            reached=[positions[leaf] for leaf in behind if leaf in positions],
        )

    def _check(self, inputs: Sequence[Argument]) -> None:
        """Against the engine itself, at the first size and at the next."""
        sizes = [value.shape for value in inputs if isinstance(value, Tensor)]
        if sizes == self._checked_at or xp.is_capturing(self.device):
            return
        results = []
        for code, context in (self._code, autocast_off(self.device)), (self._uncompiled, NO_CHANGE):
            with context, rewound(self.device) if self.findings.draws else NO_CHANGE:
                results.append(
                    [
                        t.detach().cpu().to(torch.promote_types(t.dtype, torch.float64))
                        for t in code(*inputs)
                        if xp.is_inexact(t)
                    ]
                )
        self._unchecked, self._checked_at = self._unchecked - 1, list(sizes)
        if not _agree(results[0], results[1], self._allowed()):
            warn(
                "compile=True: the compiled code disagrees with the graph that it was made from, so the "
                "graph runs uncompiled. Either Inductor is at fault, or this critic is very sensitive to "
                "rounding."
            )
            self._unchecked = 0
            self._code = functools.partial(self._under_autocast, xp.autocast_dtype(self.device.type))

    def _under_autocast(self, dtype: torch.dtype | None, *inputs: Argument) -> list[Argument]:
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            return self._uncompiled(*inputs)

    def _allowed(self) -> float:
        examples = (node.meta.get("example_value") for node in self._stretches.module.graph.nodes)
        return _ALLOWED_IN_HALF if any(getattr(t, "dtype", None) in HALF for t in examples) else _ALLOWED


def _agree(ours: Sequence[Tensor], theirs: Sequence[Tensor], allowed: float) -> bool:
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        return False
    # A result far below the others may be zero but for rounding, as a bias's gradient before a norm is.
    least = 1e-2 * max(float(tensor.norm()) for tensor in theirs)
    return not any((a - b).norm() > allowed * max(b.norm(), least) for a, b in zip(ours, theirs, strict=True))
