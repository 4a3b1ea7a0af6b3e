"""One call for a torch critic: choose its route and its engine, and shape the result."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._core.arrays import Array, Tree
from purepen._core.objectives import Objective
from purepen._core.options import Options
from purepen._core.problem import Problem
from purepen._core.stats import Outcome, Update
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
        gradients, advance = perform(self.objective, self.options, self._per_sample_grads)
        if advance is not None:  # no backward() follows
            advance()
        return gradients

    @property
    def _is_plain(self) -> bool:
        """Whether the critic's own graph is what gets differentiated."""
        return self.options.backend == "torch" and self.options.method == "batch" and not self.options.compile

    def _value(self, sandbox: Sandbox, problem: Problem) -> Outcome:
        tensors = sandbox.parameters.tensors
        if is_transformed():
            outcome = self.in_transform(sandbox, problem, tensors)
            return outcome._replace(update=update.refusal("the call ran inside a torch.func transform"))
        tracks = torch.is_grad_enabled() and problem.objective.has_gradient
        wanted = [tracks and tensor.requires_grad for tensor in tensors]
        sandbox, leaves = self.bind(sandbox, problem, tensors, wanted, tracks=tracks)
        outcome, pullback = self.solve(sandbox, leaves, problem, differentiates=tracks)
        if not leaves.originals:
            return outcome
        return Outcome(self._attached(outcome, pullback, sandbox, leaves), *outcome[1:])

    def _value_and_grad(self, sandbox: Sandbox, problem: Problem) -> tuple[Array, Tree]:
        value, gradients = self._gradients(sandbox, problem)
        return value, sandbox.parameters.gradient_tree(gradients)

    def _per_sample_grads(self, sandbox: Sandbox, problem: Problem) -> tuple[Tree, Update | None]:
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

        gradients, advance = per_sample.in_chunks(of_chunk, problem), None
        if problem.objective.advances_state and not is_transformed():
            plain = sandbox.bound(parameters.tensors, None, self.rules())
            advance = update.update_of(plain, state_of_whole_batch(plain, problem))
        return parameters.gradient_tree(gradients, (samples,)), advance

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

    def _attached(self, outcome: Outcome, pullback: Pullback, sandbox: Sandbox, leaves: Leaves) -> Tensor:
        modules, parameters, originals = sandbox.modules, sandbox.parameters, leaves.originals
        libraries.refuse_private_optimiser(originals)
        linked = attach.may_have_gradients(pullback, len(originals))
        if modules.wrappers.found or parameters.units or leaves.copies:
            # Every rank must take part in each reduction; and a hook that has an edge must not get None.
            shared = modules.wrappers.parameters() | set(
                map(id, parameters.tensors if parameters.units else ())
            )
            idle = modules.wrappers.idle(originals, leaves.tensors)
            chosen = [id(own) in shared or (leaves.copies and private.has_hooks(own)) for own in originals]
            linked = [
                (own or zeros) and not out for own, zeros, out in zip(linked, chosen, idle, strict=True)
            ]
            pullback = attach.with_zeros(pullback, originals, chosen)
        if modules.sparse:
            is_native = self._is_plain and not modules.wrappers.found
            pullback = attach.sparse(pullback, originals, modules.sparse, is_native=is_native)
        if sandbox.thawed:
            pullback = attach.after(functools.partial(attach.thaw_during_backward, sandbox.thawed), pullback)
        if outcome.update is not None:
            pullback = modules.wrappers.sharing_state(delivering(outcome.update, pullback))
        if parameters.units:
            is_averaged = bool(parameters.left_sharded) and not leaves.copies
            pullback = sharding.in_step(pullback, parameters.units, is_averaged=is_averaged)
        return modules.wrappers.announce(attach.attach(outcome.value, originals, pullback, linked))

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
        rules, objective = self.rules()._replace(fills_grad=tracks), problem.objective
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
        rules = self.rules()._replace(fills_grad="Grad" not in private.transforms())
        sandbox = sandbox.bound(tensors, None, rules)
        sandbox.modules.wrappers.refuse_transform(sharded=bool(sandbox.parameters.units))
        refuse_if_unsplittable(sandbox, problem)
        return outcome_of(sandbox, problem, chunks.with_graph(sandbox, problem))

    def per_sample(self, sandbox: Sandbox, problem: Problem) -> Gradients | None:
        """Every sample's gradient at once, if that can be done."""
        return per_sample.by_definition(sandbox, problem, self.rules())


def outcome_of(sandbox: Sandbox, problem: Problem, result: Result) -> Outcome:
    value, aux, state = result
    if not problem.objective.advances_state:
        return Outcome(value, aux)
    if problem.is_split and not problem.objective.functions:
        state = state_of_whole_batch(sandbox, problem)
    pending = None if is_transformed() else update.update_of(sandbox, state)
    return Outcome(value, aux, update.named_buffers(sandbox, state), pending)


def delivering(advance: Update, pullback: Pullback) -> Pullback:
    return attach.after(functools.partial(advance, in_backward=True), pullback)


def is_transformed() -> bool:
    return private.in_transform() or private.in_forward_mode()
