"""The two ways to run a script. Each is a `capture.Caller`, and makes a result of what the program gives."""

import dataclasses
import functools
import operator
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
from purepen._torch.attempts import report
from purepen._torch.call import by_autograd, with_buffers
from purepen._torch.compiled.capture import Script, Variant
from purepen._torch.compiled.program import Program, Solution
from purepen._torch.compiled.refusals import refused
from purepen._torch.compiled.replay import named
from purepen._torch.compiled.script import spelled_out
from purepen._torch.distributed import libraries
from purepen._torch.engine import Result, block_for
from purepen._torch.parameters import Parameters
from purepen._torch.random.generators import Generators, Position, rewound
from purepen._torch.run import Passes, Run
from purepen._torch.seen import Seen
from purepen._torch.settings import NO_CHANGE, ensuring


class Declined(BaseException):
    """Leaves Dynamo's code before that has any effect."""


class Step:
    """Within a `Run`'s block, which decides what remains of the changes that Dynamo's code makes."""

    def __init__(
        self, run: Run, problem: Problem, *, differentiates: bool, only_captures: bool = False
    ) -> None:
        self._run, self._problem = run, problem
        self._differentiates, self._only_captures = differentiates, only_captures
        self.is_repeatable = False

    def result(self, script: Script) -> Result:
        problem = self._problem
        outer = self._run
        block = outer.block(Passes.TRIAL) if problem.is_split else block_for(outer, problem)
        with block as self._run, self._run.settings.unchanged(), torch.enable_grad():
            run = self._run
            arguments = _arguments(run.parameters.critic_fn, run.stand_ins.leading, problem)
            if (trees := script.run(self, arguments)) is None:
                trees = script.capture(self, arguments)
        if trees is None:
            return by_autograd(outer, problem, differentiates=self._differentiates)
        solution = self._solution
        return Result(solution.value, _filled(solution.aux, trees, problem), solution.leaves, self._pullback)

    def meets(self, module: nn.Module) -> bool:
        run, evaluation = self._run, self._problem.evaluations[0]
        if not (run.parameters.may_close_over or evaluation.score) or module in run.parameters.modules:
            return False
        run.meet(module)
        return True

    def program(self, module: GraphModule, inputs: list[Argument]) -> Program:
        inputs = self._standing_in(inputs)
        return Program(module, inputs, self._run, self._problem, differentiates=self._differentiates)

    def outputs(self, variant: Variant, inputs: Sequence[Argument]) -> Sequence[Argument]:
        if self._only_captures:
            raise Declined
        run, program = self._run, variant.program
        findings, wrappers = program.findings, run.modules.wrappers
        for module in variant.modules:
            run.meet(module())  # type: ignore[arg-type]
        inputs = self._standing_in(inputs)
        run.seen.batch_norm |= findings.batch_norm
        run.seen.statistics |= findings.statistics
        wrappers.reached.update(inputs[number] for number in (findings.reached if wrappers.found else ()))
        if findings.draws and run.generators.is_unread:
            run.generators.seed()

        if program.is_deferred:
            self._pullback = _deferred(program, inputs)
            self._solution = solution = program([*inputs, program.ones(self._problem)])
        else:
            self._solution = solution = program(inputs)
            self._pullback = Stored(solution.gradients)
        if (asked := run.stand_ins.asked) is not None:
            run.seen.others |= not asked.issuperset(solution.leaves)
            if not asked.isdisjoint(graph.leaves_among(graph.nodes_behind(solution.leaves))):
                raise refused("it closes over a tensor that was computed from params", "Compute that in it")
        run.seen.changed |= bool(program.layout.written)
        writes_copies = all(
            id(inputs[number]) in run.snapshot.swapped for number, _ in program.layout.written
        )
        is_undone = not (self._problem.objective.advances_state or (variant.is_pure and writes_copies))
        needs_run = wrappers.found or run.modules.sparse or run.stand_ins.by_id or is_undone
        self.is_repeatable = variant.is_repeatable = not needs_run
        return solution.outputs

    def _standing_in(self, inputs: Sequence[Argument]) -> list[Argument]:
        """Dynamo finds a module's own tensor by a second reference, or in a module that is not yet met."""
        copies = {id(own): copy for copy, own in self._run.snapshot.swapped.values()}
        by_id = copies | self._run.stand_ins.by_id
        return [by_id.get(id(value), value) for value in inputs] if by_id else list(inputs)


class Repeat:
    """Without a `Run`, for a variant that needs none. On a small critic that halves the call's own time."""

    def __init__(self, options: Options, problem: Problem) -> None:
        self._options, self._problem = options, problem

    def outcome(self, script: Script) -> Outcome | None:
        """None if it takes a `Step`."""
        options, problem = self._options, self._problem
        leading = (options.params,) if options.takes_params else ()
        try:
            if (trees := script.run(self, _arguments(options.critic_fn, leading, problem))) is None:
                return None
        except Declined:
            return None
        solution, objective = self._solution, problem.objective
        report(self._seen, objective)
        libraries.refuse_private_optimiser(solution.leaves)
        outcome = Outcome(solution.value, _filled(solution.aux, trees, problem))
        if objective.advances_state:
            parameters = Parameters(options.critic_fn, options.params, takes_params=options.takes_params)
            outcome = with_buffers(outcome, parameters, self._written.__contains__)
        value = attach.attach(
            outcome.value, solution.leaves, Stored(solution.gradients), [True] * len(solution.leaves)
        )
        return Outcome(value, *outcome[1:])

    def outputs(self, variant: Variant, inputs: Sequence[Argument]) -> Sequence[Argument]:
        program, key = variant.program, self._options.key
        if not (variant.is_repeatable and program.layout.leaves):
            raise Declined
        self._written = {inputs[number] for number, _ in program.layout.written}
        self._seen = Seen(batch_norm=program.findings.batch_norm)
        solve = functools.partial(program, inputs, writes=self._problem.objective.advances_state)
        if key is None or not (program.findings.draws or isinstance(key, torch.Generator)):
            self._solution = solve()
        else:
            generators = Generators(key, program.device)

            def seeded() -> Solution:
                if program.findings.draws:
                    generators.seed()
                return solve()

            self._solution = ensuring(seeded, generators.close)
        return self._solution.outputs


def _arguments(critic_fn: Function, leading: tuple[object, ...], problem: Problem) -> tuple[Tree, ...]:
    """Those of `script.passes`. The numbers become tensors, so that a new value is no new code."""
    data, examples, evaluations = problem.data, problem.batches, problem.evaluations
    if isinstance(score := evaluations[0].score, operator.itemgetter | operator.attrgetter):
        evaluations = [dataclasses.replace(own, score=spelled_out(score)) for own in evaluations]
    as_tensor = functools.partial(xp.as_tensor, device=data.device, dtype=xp.wide_dtype(data))
    if problem.method == "vmap":
        examples = [
            take(xp, batch, count, 0, 1) for batch, count in zip(examples, problem.samples, strict=True)
        ]
    return (
        *(critic_fn, leading, evaluations, problem.batches, xp.tree_map(as_tensor, problem.scalars)),
        examples,
        {own.name: own.function for own in problem.objective.functions},  # type: ignore[attr-defined]
        problem.objective.shows_gradients,
    )


def _filled(aux: Tree, trees: dict[str, Tree], problem: Problem) -> Tree:
    """With the structures of the `trees` that the script returned."""

    def like_tree(name: str, arrays: list[Tensor]) -> Packed | None:
        tree, rows = trees.get(name), len(arrays[0]) if arrays and problem.is_split else None
        return None if tree is None else Packed(arrays, packed(xp, tree, name, rows=rows).skeleton)

    return named(aux, like_tree) if trees else aux


def _deferred(program: Program, inputs: Sequence[Argument]) -> Pullback:
    """The program runs again for the caller's weights, on the values that the inputs have now."""
    start = Position(program.device)
    with torch.no_grad():
        inputs = list(map(xp.copy, inputs))

    def pullback(cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
        assert cotangent is not None
        with rewound(program.device, to=start) if program.findings.draws else NO_CHANGE:
            return program([*inputs, cotangent.contiguous()], writes=False).gradients

    return pullback
