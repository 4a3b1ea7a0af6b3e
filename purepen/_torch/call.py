"""One call for a torch critic: choose its route and its engine, and shape the result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._core.arrays import Array, Tree
from purepen._core.objectives import Objective
from purepen._core.options import Options
from purepen._core.problem import Problem
from purepen._core.stats import Outcome
from purepen._torch import attach, definition, libraries, per_sample, sharding, update
from purepen._torch.attach import Pullback
from purepen._torch.attempts import perform
from purepen._torch.compat import private
from purepen._torch.engines import autograd, chunks, functional, merge
from purepen._torch.engines.engine import Engine, Result
from purepen._torch.interaction import refuse_if_unsplittable, state_of_whole_batch
from purepen._torch.sandbox.escapes import Seal
from purepen._torch.sandbox.leaves import Gradients, Leaves
from purepen._torch.sandbox.mode import Rules
from purepen._torch.sandbox.sandbox import Sandbox


class TorchCall:
    """`purepen._api.Call`.

    Inside the caller's `torch.func` transform the objective is a plain function, which the caller
    differentiates. Otherwise an engine takes the gradient during the call, and `attach` hands it out later.
    """

    def __init__(self, objective: Objective, options: Options) -> None:
        self.objective, self.options = objective, options

    def value(self) -> Outcome:
        return perform(self.objective, self.options, self._value, may_shard=self._is_plain)

    def value_and_grad(self) -> tuple[Array, Tree]:
        return perform(self.objective, self.options, self._value_and_grad)

    def per_sample_grads(self) -> Tree:
        return perform(self.objective, self.options, self._per_sample_grads)

    @property
    def _is_plain(self) -> bool:
        """Whether the critic's own graph is what gets differentiated."""
        return self.options.backend == "torch" and self.options.method == "batch" and not self.options.compile

    def _value(self, sandbox: Sandbox, problem: Problem) -> Outcome:
        tensors = sandbox.parameters.tensors
        if is_transformed():
            outcome = self.in_transform(sandbox, problem, tensors)
            value = None if outcome.value is None else attach.tied(outcome.value, tensors)
            return Outcome(
                value, *outcome[1:3], update.refusal("critic_loss ran inside a torch.func transform")
            )
        tracks = torch.is_grad_enabled() and problem.objective.has_gradient
        wanted = [tracks and tensor.requires_grad for tensor in tensors]
        sandbox, leaves = self.bind(sandbox, problem, tensors, wanted, tracks=tracks)
        outcome, pullback = self.solve(sandbox, leaves, problem, differentiates=tracks)
        if not leaves.originals:
            return outcome
        return Outcome(self._attached(outcome.value, pullback, sandbox, leaves), *outcome[1:])

    def _value_and_grad(self, sandbox: Sandbox, problem: Problem) -> tuple[Array, Tree]:
        value, gradients = self._gradients(sandbox, problem)
        return value, sandbox.parameters.gradient_tree(gradients)

    def _per_sample_grads(self, sandbox: Sandbox, problem: Problem) -> Tree:
        parameters, samples = sandbox.parameters, problem.samples[0]
        refuse_if_unsplittable(
            sandbox.bound(parameters.tensors, None, self.rules()), problem, per_sample=True
        )

        def of_chunk(chunk: Problem) -> Gradients:
            # The probe, which notices float16, does not run a lone sample.
            found = self.per_sample(sandbox, chunk) if samples > 1 and any(parameters.asked_for()) else None
            return found or per_sample.one_at_a_time(
                lambda one: self._gradients(sandbox, one)[1], sandbox, chunk
            )

        return parameters.gradient_tree(per_sample.in_chunks(of_chunk, problem), (samples,))

    def _gradients(self, sandbox: Sandbox, problem: Problem) -> tuple[Tensor, Gradients]:
        """The value, and a gradient or None for each of the parameters' tensors."""
        tensors, wanted = sandbox.parameters.tensors, sandbox.parameters.asked_for()
        if is_transformed():

            def penalty(chosen: list[Tensor]) -> tuple[Tensor, Tree]:
                return self.in_transform(
                    sandbox, problem, functional.spread(chosen, wanted, tensors)
                ).value, ()

            value, vjp, _ = definition.value_and_pullback(penalty, functional.select(tensors, wanted))
            return value, functional.spread(vjp(torch.ones_like(value))[0], wanted, [None] * len(wanted))
        sandbox, leaves = self.bind(sandbox, problem, tensors, wanted, tracks=False)
        result, pullback = self.solve(sandbox, leaves, problem, differentiates=any(wanted))
        if leaves.passed_over and not tensors:
            raise ValueError(
                "params must hold what is to be differentiated, but it holds nothing, and critic_fn closes "
                "over a trainable module or tensor. Pass that as params, with critic_fn=lambda D, x: D(x)."
            )
        return result.value, leaves.by_tensor(pullback(None, again=False), tensors, sandbox.tensors)

    def _attached(self, value: Tensor, pullback: Pullback, sandbox: Sandbox, leaves: Leaves) -> Tensor:
        modules, parameters = sandbox.modules, sandbox.parameters
        libraries.refuse_private_optimiser(leaves.originals)
        if modules.sparse:
            pullback = attach.sparse(pullback, leaves.originals, modules.sparse, is_native=self._is_plain)
        if parameters.units:
            is_averaged = bool(parameters.left_sharded) and not leaves.copies
            pullback = sharding.in_step(pullback, parameters.units, is_averaged=is_averaged)
        idle = modules.wrappers.idle(leaves.originals, leaves.tensors)
        return modules.wrappers.announce(attach.attach(value, leaves.originals, pullback, idle))

    def bind(
        self,
        sandbox: Sandbox,
        problem: Problem,
        tensors: Sequence[Tensor],
        wanted: Sequence[bool],
        *,
        tracks: bool,
        dtype: torch.dtype | None = None,
    ) -> tuple[Sandbox, Leaves]:
        """The sandbox on leaves for `tensors`, of which those that are `wanted` need a gradient."""
        deferred = problem.objective.reduction == "none" and (tracks or any(wanted))
        leaves = Leaves(tracks=tracks, copies=deferred, dtype=dtype)
        # Where gradients are returned, a function's `params` count apart from its other ways to them.
        apart = sandbox.parameters.given if sandbox.parameters.takes_params and not tracks else 0
        bound = [
            (leaves.stand_in if index < apart else leaves.add)(tensor, wanted=want)
            for index, (tensor, want) in enumerate(zip(tensors, wanted, strict=True))
        ]
        rules, objective = self.rules(), problem.objective
        if problem.method == "batch" and not set(objective.scored).isdisjoint(objective.penalised):
            merging = rules.merging or self.options.compile or merge.pays(problem.data, tensors)
            rules = rules._replace(merging=merging, prunes=False)
        return sandbox.bound(bound, leaves, rules), leaves

    def solve(
        self, sandbox: Sandbox, leaves: Leaves, problem: Problem, *, differentiates: bool
    ) -> tuple[Outcome, Pullback]:
        refuse_if_unsplittable(sandbox, problem)
        solver, seal = chunks.Solver(self.engine(sandbox, problem), sandbox, leaves), Seal()
        result, pullback = solver.solve(problem, differentiates=differentiates)
        outcome = outcome_of(sandbox, problem, result)
        seal.apply(sandbox.seen, leaves.first_node)
        return outcome, seal.opened_for(pullback) if leaves.copies else pullback

    # What the JAX oracle does otherwise:

    def rules(self) -> Rules:
        fast, differences = not private.in_forward_mode(), self.options.second_derivative == "difference"
        return Rules(2, fast, differences=differences, recomputes=fast and not self.options.compile)

    def engine(self, sandbox: Sandbox, problem: Problem) -> Engine:
        if self.options.compile:
            from purepen._torch.engines import compiled

            return compiled.solve
        by_definition = problem.method == "vmap" and functional.can_take(sandbox, problem)
        return functional.solve if by_definition else autograd.solve

    def in_transform(self, sandbox: Sandbox, problem: Problem, tensors: Sequence[Tensor]) -> Outcome:
        sandbox = sandbox.bound(tensors, None, self.rules())
        sandbox.modules.wrappers.refuse_transform(sharded=bool(sandbox.parameters.units))
        refuse_if_unsplittable(sandbox, problem)
        return outcome_of(sandbox, problem, chunks.with_graph(sandbox, problem))

    def per_sample(self, sandbox: Sandbox, problem: Problem) -> Gradients | None:
        """Every sample's gradient at once, if that can be done."""
        return per_sample.by_definition(sandbox, problem, self.rules())


def outcome_of(sandbox: Sandbox, problem: Problem, result: Result) -> Outcome:
    value, aux, state = result
    if not problem.objective.reports_state:
        return Outcome(value, aux)
    if problem.is_split and (sandbox.seen.changed or sandbox.seen.statistics):
        state = state_of_whole_batch(sandbox, problem)
    pending = None if is_transformed() else update.update_of(sandbox, state)
    return Outcome(value, aux, update.named_buffers(sandbox, state), pending)


def is_transformed() -> bool:
    return private.in_transform() or private.in_forward_mode()
