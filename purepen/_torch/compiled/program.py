"""The engine on one of Dynamo's graphs, as a pure function of that graph's inputs: compiled, and checked."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from purepen._core.arrays import Tree
from purepen._core.objectives import OnPacked
from purepen._core.problem import Problem
from purepen._core.trees import arrays_in, with_arrays
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.arrays import Argument
from purepen._torch.attach import refusing
from purepen._torch.attempt import Attempt
from purepen._torch.call import by_autograd
from purepen._torch.compat import dynamo, messages, private, trees
from purepen._torch.compiled import check, tracing
from purepen._torch.compiled.causes import Uncompilable
from purepen._torch.compiled.cuda_graphs import Graphed
from purepen._torch.compiled.replay import Replay, Stretches
from purepen._torch.functions.precision import in_full_float32
from purepen._torch.loss_derivatives import refuse_to_compile
from purepen._torch.parameters import Parameters
from purepen._torch.random.generators import Generators, rewound
from purepen._torch.settings import NO_CHANGE, TorchSettings, autocast_off, ensuring
from purepen._torch.state.modules import Modules
from purepen._torch.state.stored import NO_GRAPH
from purepen._torch.state.undo import UndoLog
from purepen._torch.traits import CriticTraits, Restart

GRAPHED_ON = "cuda"
_SORTS = {False: "constant", True: "differentiable"}


class CompileMode(NamedTuple):
    differentiates: bool
    replays: bool
    default_device: torch.device | None


class ResultLayout(NamedTuple):
    """What a program's results are, in their order. Its inputs are known by their positions.

    Attributes:
        leaves: The inputs that get a gradient.
        result: The objective's value and what comes beside it, with a zero for each tensor.
        written: The inputs that get new values, each with whether autograd would count that write.
        outputs: For each of the captured graph's own outputs, the input that it is, or else one of `_SORTS`.
    """

    leaves: list[int]
    result: Tree
    written: list[tuple[int, bool]]
    outputs: list[int | str]


class Solution(NamedTuple):
    """One call's results. `outputs` are the captured graph's own, for the side effects of Dynamo's code."""

    value: Tensor
    aux: Tree
    leaves: list[Tensor]
    gradients: list[Tensor | None]
    outputs: list[Argument]


class Program:
    """The compiled engine. It is made within Dynamo's backend, so what it assumes of a size is guarded.

    A gradient that `is_deferred` takes the value's cotangent as a last input. No tensor is kept alive.

    Attributes:
        draws, batch_norm, statistics: What an eager call would have seen the critic use.
        reached: The inputs behind the critic's outputs.
    """

    def __init__(
        self,
        module: GraphModule,
        inputs: list[Argument],
        attempt: Attempt,
        problem: Problem,
        mode: CompileMode,
    ):
        self._stretches, self._differentiates = Stretches.of(module), mode.differentiates
        refuse_to_compile(module, self._stretches.by_name, inputs)
        self._route, self.device = attempt.route, problem.data.device
        self._traits = CriticTraits(float16=attempt.traits.float16)
        self._problem = problem._replace(
            objective=problem.objective.with_functions(lambda function: OnPacked(function.name, id)),  # type: ignore[attr-defined]
            evaluations=[dataclasses.replace(e, arguments=None, score=None) for e in problem.evaluations],
            batches=[],
            scalars=None,  # type: ignore[arg-type]
        )
        self._tracked, self._written = list(map(xp.is_trainable, inputs)), set[int]()
        self.is_deferred = mode.differentiates and problem.objective.reduction == "none"

        inputs = list(map(dynamo.hint, inputs))
        inputs += [self.ones(problem)] if self.is_deferred else []
        with mode.default_device or NO_CHANGE:  # which Dynamo hides from its backend
            self._rehearse(inputs)
            try:
                traced = tracing.traced(self._uncompiled, fakes := self._fakes(is_fixed=False))
            except RuntimeError as error:
                if not messages.is_about_a_symbol(error):
                    raise
                traced = tracing.traced(self._uncompiled, fakes := self._fakes(is_fixed=True))
        traced = tracing.channels_last(traced, fakes)
        self._code = self._compiled = tracing.by_inductor(traced, fakes, self.device, draws=self.draws)
        if mode.replays and self.device.type == GRAPHED_ON:
            self._code = Graphed(self._compiled, traced, self.device)
        self._unchecked, self._checked_at = 2 if tracing.is_symbolic(fakes) else 1, list[object]()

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
        """Run the code. If it `writes`, it overwrites the inputs that the critic would."""
        if self._unchecked:
            in_full_float32(functools.partial(self._check, inputs))
        with autocast_off(self.device):
            # TF32 would swamp a difference, and the flags cannot change within compiled code.
            code = functools.partial(self._code, *inputs)
            results = in_full_float32(code) if self._route.differences else code()
        leaves, result, written, made = self.layout
        rest = iter(results[len(leaves) :])
        value, aux = with_arrays(xp, result, rest)
        targets = [inputs[n] if is_counted else inputs[n].data for n, is_counted in written]
        if (pairs := list(zip(targets, rest, strict=False))) and writes:
            dynamo.copy_all(pairs)
        outputs = [inputs[kind] if isinstance(kind, int) else next(rest) for kind in made]
        if stored := [n for n, kind in enumerate(made) if kind == "differentiable"]:
            outputs = refusing(NO_GRAPH, outputs, stored, list(filter(xp.is_trainable, inputs)))
        return Solution(value, aux, [inputs[n] for n in leaves], list(results[: len(leaves)]), outputs)

    def _rehearse(self, inputs: Sequence[Argument]) -> None:
        """Run the engine on real values, which its checks need, and learn which inputs are written."""
        at = {n: xp.address(value) for n, value in enumerate(inputs) if isinstance(value, Tensor)}
        while True:
            log = _InputWrites(trees.tensors(inputs))
            try:
                with rewound(self.device), log:
                    attempt, _ = self._solve(inputs, learns=True)
                    self.draws = attempt.generators.were_used()
                break
            except Restart as again:
                self._traits = self._traits.after(again)
            finally:
                log.undo()
        self.batch_norm, self.statistics = attempt.seen.batch_norm, attempt.seen.statistics
        written = set(map(xp.address, log.written.values()))
        self._written = {number for number in at if at[number] in written}
        if len(self._written) > len(written) or not written.isdisjoint(self._made_in):
            raise Uncompilable("it overwrites a tensor that it also holds a view of")
        if attempt.generators.drew or attempt.seen.redraws:
            raise Uncompilable("it draws at random, and approx-r1 or a difference needs the same draws twice")

    def _uncompiled(self, *inputs: Argument) -> list[Argument]:
        return self._solve(inputs)[1]

    def _solve(self, inputs: Sequence[Argument], *, learns: bool = False) -> tuple[Attempt, list[Argument]]:
        cotangent = inputs[-1] if self.is_deferred else None
        inputs = [
            (value.clone() if n in self._written else value.detach().requires_grad_(is_tracked))
            if isinstance(value, Tensor)
            else value
            for n, (value, is_tracked) in enumerate(zip(inputs, self._tracked, strict=False))
        ]
        positions = {value: n for n, value in enumerate(inputs) if isinstance(value, Tensor)}
        replay, settings = Replay(self._stretches, inputs), TorchSettings()
        parameters = Parameters(replay.critic, list(positions), takes_params=True)
        attempt = Attempt(parameters, Generators(None, self.device), settings, self._traits, Modules([]))
        attempt.route, attempt.inputs = self._route, list(positions)
        written = [inputs[number] for number in sorted(self._written)]

        def solve() -> list[Argument]:
            settings.change()
            result = by_autograd(attempt, replay.problem(self._problem), differentiates=self._differentiates)
            found = zip(result.leaves, result.pullback(cotangent, again=False), strict=False)
            gradients = {leaf: g.to_dense() for leaf, g in found if g is not None}
            if not all(leaf in positions for leaf in gradients):
                raise Uncompilable("a custom Function uses a trainable tensor that it is not given")
            outputs, leaves = replay.rest(), [tensor for tensor in positions if tensor in gradients]
            sorts = [_SORTS[self._differentiates and xp.is_trainable(output)] for output in outputs]
            self.layout = ResultLayout(
                [positions[leaf] for leaf in leaves],
                xp.tree_map(lambda _: 0, result[:2]),
                [(positions[target], private.version(target) > 0) for target in written],
                [positions.get(t, s) if xp.is_own(t) else s for t, s in zip(outputs, sorts, strict=True)],
            )
            made = [t for t, kind in zip(outputs, self.layout.outputs, strict=True) if isinstance(kind, str)]
            if learns:
                self._made_in = xp.addresses([output for output in made if isinstance(output, Tensor)])
                behind = graph.leaves_among(graph.nodes_behind(map(private.plain, replay.outputs)))
                self.reached = [positions[leaf] for leaf in behind if leaf in positions]
            results = *map(gradients.get, leaves), *arrays_in(xp, result[:2]), *written, *made
            return [private.plain(t).detach() if isinstance(t, Tensor) else t for t in results]

        return attempt, ensuring(solve, settings.restore)

    def _check(self, inputs: Sequence[Argument]) -> None:
        """Against the engine itself, at the first size and at the next."""
        sizes = [value.shape for value in inputs if isinstance(value, Tensor)]
        if sizes == self._checked_at or xp.is_capturing(self.device):
            return
        examples = [node.meta.get("example_value") for node in self._stretches.module.graph.nodes]
        eps = max(torch.finfo(t.dtype).eps for t in examples if xp.is_inexact(t))
        weights = {n for n, t in enumerate(inputs) if xp.is_trainable(t) or isinstance(t, nn.Parameter)}

        def expected(step: float) -> list[Argument]:
            off = {n: check.nudged(inputs[n], step) for n in weights if step and xp.is_inexact(inputs[n])}
            with rewound(self.device) if self.draws else NO_CHANGE:
                return self._uncompiled(*[off.get(n, value) for n, value in enumerate(inputs)])

        with autocast_off(self.device), rewound(self.device) if self.draws else NO_CHANGE:
            found = self._compiled(*inputs)
        if check.compare(found, expected, eps):
            self._unchecked, self._checked_at = self._unchecked - 1, list(sizes)


class _InputWrites(UndoLog):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._all = set(map(xp.address, inputs))
        self._trainable = set(map(xp.address, filter(xp.is_trainable, inputs)))

    def save(self, tensor: Tensor, key: Hashable) -> None:
        if xp.address(tensor) in self._trainable:
            raise Uncompilable("it overwrites its parameters")
        if xp.address(tensor) in self._all:
            super().save(tensor, key)
