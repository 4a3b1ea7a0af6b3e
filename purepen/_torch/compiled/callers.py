"""The two ways to run a script. Each is a `capture.Caller`, and makes a result of what the program gives."""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from purepen._core.arrays import Tree
from purepen._core.evaluate import take
from purepen._core.options import Function, Options
from purepen._core.problem import Problem
from purepen._core.stats import Outcome
from purepen._core.trees import Packed, packed
from purepen._torch import arrays as xp
from purepen._torch import attach, graph
from purepen._torch.arrays import Argument
from purepen._torch.attach import Pullback, Stored
from purepen._torch.attempt import Attempt, Passes
from purepen._torch.call import with_buffers
from purepen._torch.compat import dynamo
from purepen._torch.compiled.capture import Script, Variant
from purepen._torch.compiled.causes import Uncompilable, cause_of
from purepen._torch.compiled.program import CompileMode, Program, Solution
from purepen._torch.compiled.replay import named
from purepen._torch.distributed import libraries
from purepen._torch.engine import Result, block_for, has_hooked_input
from purepen._torch.parameters import Parameters
from purepen._torch.random.generators import Generators, Position, rewound
from purepen._torch.restarts import report
from purepen._torch.settings import NO_CHANGE, ensuring
from purepen._torch.traits import Observations


class Declined(BaseException):
    """Leaves Dynamo's code before that has any effect."""


class FullCaller:
    """Runs a script in an attempt's block, which decides what remains of the changes that it makes."""

    def __init__(self, attempt: Attempt, problem: Problem, mode: CompileMode) -> None:
        self._outer, self._problem, self._mode = attempt, problem, mode
        self.is_repeatable = self._only_captures = False

    def result(self, script: Script) -> Result | None:
        """The script's result, or None if Dynamo stands aside."""
        outer, problem = self._outer, self._problem
        if outer.parameters.units:
            raise Uncompilable("torch cannot capture FSDP2's hooks")
        if has_hooked_input(problem, outer.stand_ins.origins):
            raise Uncompilable("its input has a gradient hook")
        block = outer.block(Passes.TRIAL) if problem.is_split else block_for(outer, problem)
        with block as self._attempt, self._attempt.settings.unchanged(), torch.enable_grad():
            arguments = _arguments(
                script, outer.parameters.critic_fn, self._attempt.stand_ins.leading, problem
            )
            if (trees := script.run(self, arguments)) is None:
                trees = script.capture(self, arguments)
        if trees is None:
            return None
        value, aux, leaves, *_ = self._solution
        return Result(value, _filled(aux, trees, problem), leaves, self._pullback)

    def obstacle(self, script: Script) -> str | None:
        """Capture and compile, but run nothing. The result is the cause of a failure."""
        self._only_captures = True
        try:
            with rewound(self._problem.data.device):
                self.result(script)
        except (Declined, Exception) as error:
            return cause_of(error) if isinstance(error, Exception) else None
        return None

    def meets(self, module: nn.Module) -> bool:
        parameters, score = self._attempt.parameters, self._problem.evaluations[0].score
        if is_new := bool(parameters.may_close_over or score) and module not in parameters.modules:
            self._attempt.meet(module)
        return is_new

    def program(self, module: GraphModule, inputs: list[Argument]) -> Program:
        return Program(module, self._standing_in(inputs), self._attempt, self._problem, self._mode)

    def outputs(self, variant: Variant, inputs: Sequence[Argument]) -> Sequence[Argument]:
        if self._only_captures:
            raise Declined
        attempt, program, wrappers = self._attempt, variant.program, self._attempt.modules.wrappers
        for module in variant.modules:
            attempt.meet(module())  # type: ignore[arg-type]
        inputs = self._standing_in(inputs)
        if (asked := attempt.stand_ins.asked) is not None:
            leaves = [inputs[number] for number in program.layout.leaves]
            if not asked.isdisjoint(graph.leaves_among(graph.nodes_behind(leaves))):
                raise Uncompilable("it closes over a tensor that was computed from params")
            attempt.seen.others |= not asked.issuperset(leaves)
        attempt.seen.batch_norm |= program.batch_norm
        attempt.seen.statistics |= program.statistics
        wrappers.reached.update(inputs[number] for number in (program.reached if wrappers.found else ()))
        if program.draws and attempt.generators.is_unread:
            attempt.generators.seed()

        deferred = _deferred(program, inputs) if program.is_deferred else None
        self._solution = solution = program([*inputs, program.ones(self._problem)] if deferred else inputs)
        self._pullback = deferred or Stored(solution.gradients)
        attempt.seen.changed |= bool(program.layout.written)
        writes_copies = all(id(inputs[n]) in attempt.snapshot.swapped for n, _ in program.layout.written)
        is_undone = not (self._problem.objective.advances_state or (variant.is_pure and writes_copies))
        needs_run = wrappers.found or attempt.modules.sparse or attempt.stand_ins.by_id or is_undone
        self.is_repeatable = variant.is_repeatable = not needs_run
        return solution.outputs

    def _standing_in(self, inputs: Sequence[Argument]) -> list[Argument]:
        """Dynamo finds a module's own tensor by a second reference, or in a module that is not yet met."""
        copies = {id(own): copy for copy, own in self._attempt.snapshot.swapped.values()}
        by_id = copies | self._attempt.stand_ins.by_id
        return [by_id.get(id(value), value) for value in inputs] if by_id else list(inputs)


class RepeatCaller:
    """Runs a variant that needs no `Attempt`. On a small critic that halves the call's own time."""

    def __init__(self, options: Options, problem: Problem) -> None:
        self._options, self._problem = options, problem

    def outcome(self, script: Script) -> Outcome | None:
        """The script's outcome, or None if it takes a `FullCaller`."""
        options, problem = self._options, self._problem
        if has_hooked_input(problem, {}):
            return None
        leading = (options.params,) if options.takes_params else ()
        try:
            if (trees := script.run(self, _arguments(script, options.critic_fn, leading, problem))) is None:
                return None
        except (Declined, Exception):  # the `FullCaller` finds out whose fault an error is
            return None
        (value, aux, leaves, gradients, _), objective = self._solution, problem.objective
        report(self._seen, objective)
        libraries.refuse_private_optimiser(leaves)
        outcome = Outcome(value, _filled(aux, trees, problem))
        if objective.advances_state:
            parameters = Parameters(options.critic_fn, options.params, takes_params=options.takes_params)
            outcome = with_buffers(outcome, parameters, self._written.__contains__)
        return Outcome(attach.attach(value, leaves, Stored(gradients), [True] * len(leaves)), *outcome[1:])

    def outputs(self, variant: Variant, inputs: Sequence[Argument]) -> Sequence[Argument]:
        program, key = variant.program, self._options.key
        if not (variant.is_repeatable and program.layout.leaves):
            raise Declined
        self._written = {inputs[number] for number, _ in program.layout.written}
        self._seen = Observations(batch_norm=program.batch_norm)
        is_drawn_from = key is not None and (program.draws or isinstance(key, torch.Generator))
        generators = Generators(key, program.device) if is_drawn_from else None

        def solve() -> Solution:
            if generators and program.draws:
                generators.seed()
            return program(inputs, writes=self._problem.objective.advances_state)

        self._solution = ensuring(solve, generators.close) if generators else solve()
        return self._solution.outputs


def _arguments(script: Script, critic_fn: Function, leading: Tree, problem: Problem) -> tuple[Tree, ...]:
    """The arguments of `script.passes`. Numbers become tensors, so that a new value is no new code."""
    data, examples, evaluations = problem.data, problem.batches, problem.evaluations
    if score := dynamo.followable(evaluations[0].score):
        evaluations = [dataclasses.replace(own, score=score) for own in evaluations]
    as_tensor = functools.partial(xp.as_tensor, device=data.device, dtype=xp.wide_dtype(data))
    if problem.method == "vmap":
        examples = [take(xp, *pair, 0, 1) for pair in zip(examples, problem.samples, strict=True)]
    return (
        *(critic_fn, leading, evaluations, problem.batches, xp.tree_map(as_tensor, problem.scalars)),
        script.annealing.numbers(problem.objective.kind, as_tensor),
        examples,
        {own.name: own.function for own in problem.objective.functions},  # type: ignore[attr-defined]
        problem.objective.shows_gradients,
    )


def _filled(aux: Tree, trees: dict[str, Tree], problem: Problem) -> Tree:
    """The objective's `aux`, with the structures of the `trees` that the script returned."""

    def like_tree(name: str, arrays: list[Tensor]) -> Packed | None:
        tree, rows = trees.get(name), len(arrays[0]) if arrays and problem.is_split else None
        return None if tree is None else Packed(arrays, packed(xp, tree, name, rows=rows).skeleton)

    return named(aux, like_tree) if trees else aux


def _deferred(program: Program, inputs: Sequence[Argument]) -> Pullback:
    """The program runs again for the caller's weights, on the values that the inputs have now."""
    with torch.no_grad():
        start, inputs = Position(program.device), list(map(xp.copy, inputs))

    def pullback(cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
        assert cotangent is not None
        with rewound(program.device, to=start) if program.draws else NO_CHANGE:
            return program([*inputs, cotangent.contiguous()], writes=False).gradients

    return pullback
