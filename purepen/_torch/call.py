"""One call for a torch critic: choose its engine, and shape the result."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from purepen._core.arrays import Array, Tree
from purepen._core.errors import UnsupportedCritic
from purepen._core.objectives import Objective
from purepen._core.options import Options
from purepen._core.problem import Problem
from purepen._core.stats import Outcome
from purepen._torch import definition, delivery, loss_derivatives
from purepen._torch.attempt import Attempt, Passes
from purepen._torch.backward import merge
from purepen._torch.backward.second import Backward
from purepen._torch.compat import private
from purepen._torch.eager import EagerCritic
from purepen._torch.engine import Engine, Result, block_for, has_hooked_input, on_leaves, run_objective
from purepen._torch.parameters import Parameters
from purepen._torch.restarts import perform
from purepen._torch.route import Route
from purepen._torch.split import chunks, per_sample
from purepen._torch.split.interaction import advance_as_whole_batch, refuse_if_unsplittable
from purepen._torch.split.per_sample import Gradients, spread
from purepen._torch.state import snapshot, stored
from purepen._torch.state.stand_ins import StandIns


def by_autograd(attempt: Attempt, problem: Problem, *, differentiates: bool) -> Result:
    """The default engine: the objective's value, and its gradient by the leaves of the critic's graph."""
    with block_for(attempt, problem) as attempt, torch.set_grad_enabled(differentiates):
        backward = Backward(attempt, problem, differentiates=differentiates)
        value, aux = run_objective(attempt, problem, functools.partial(EagerCritic, backward))
        leaves, pullback = backward.of(value)
    return Result(value if value is None else value.detach(), aux, leaves, pullback)


class TorchCall:
    """`purepen._api.Call`.

    Inside the caller's `torch.func` transform the objective is a plain function, which the caller
    differentiates. Otherwise an engine takes the gradient during the call, and `backward()` delivers it.
    """

    def __init__(self, objective: Objective, options: Options) -> None:
        self.objective, self.options = objective, options
        self._is_plain = options.backend == "torch" and options.method == "batch" and not options.compile
        """Whether the critic's own graph is what gets differentiated."""

    def value(self) -> Outcome:
        return perform(self.objective, self.options, self._value, may_shard=self._is_plain)

    def _value(self, attempt: Attempt, problem: Problem) -> Outcome:
        tensors, options = attempt.parameters.tensors, self.options
        if is_transformed():
            return self.in_transform(attempt, loss_derivatives.allowed_in(problem, attempt, options), tensors)
        tracks = torch.is_grad_enabled() and problem.objective.has_gradient
        records = tracks or loss_derivatives.needs_graph(attempt, problem, options)
        stand_ins = StandIns.as_leaves(attempt.parameters, None if records else [False] * len(tensors))
        attempt = self.bind(attempt, problem, stand_ins)
        if problem.objective.functions:
            problem = loss_derivatives.allowed_in(problem, attempt, options, is_detached=records != tracks)
        result = self.solve(attempt, problem, differentiates=records)
        outcome = outcome_of(attempt, problem, result)
        if not tracks:
            return outcome
        stored.close_leaves(attempt.stand_ins.origins)
        return Outcome(delivery.attached(attempt, result, is_plain=self._is_plain), *outcome[1:])

    def value_and_grad(self) -> tuple[Array, Tree]:
        return perform(self.objective, self.options, self._value_and_grad)

    def per_sample_grads(self) -> Tree:
        return perform(self.objective, self.options, self._per_sample_grads)

    def _value_and_grad(self, attempt: Attempt, problem: Problem) -> tuple[Array, Tree]:
        value, gradients = self._gradients(attempt, problem)
        return value, attempt.parameters.gradient_tree(gradients)

    def _per_sample_grads(self, attempt: Attempt, problem: Problem) -> Tree:
        parameters, samples = attempt.parameters, problem.samples[0]
        plain = attempt.bound(StandIns.of(parameters, parameters.tensors), self.route())
        refuse_if_unsplittable(plain, problem, per_sample=True)
        trial, plain_trial = attempt.block(Passes.TRIAL), plain.block(Passes.TRIAL)

        def of_chunk(chunk: Problem) -> Gradients:
            # The probe, which notices float16, does not run a lone sample.
            is_at_once = samples > 1 and any(parameters.asked_for())
            found = self.per_sample(plain_trial, chunk) if is_at_once else None
            return found or per_sample.one_at_a_time(
                lambda one: self._gradients(trial, one)[1], parameters, chunk
            )

        gradients = per_sample.in_chunks(of_chunk, problem)
        with block_for(plain, problem) as plain:
            advance_as_whole_batch(plain, problem)
        return parameters.gradient_tree(gradients, (samples,))

    def _gradients(self, attempt: Attempt, problem: Problem) -> tuple[Tensor, Gradients]:
        tensors, wanted = attempt.parameters.tensors, attempt.parameters.asked_for()
        if is_transformed():

            def penalty(chosen: list[Tensor]) -> tuple[Tensor, Tree]:
                return self.in_transform(attempt, problem, spread(chosen, wanted, tensors)).value, ()

            value, vjp, _ = definition.value_and_pullback(penalty, list(itertools.compress(tensors, wanted)))
            return value, spread(vjp(torch.ones_like(value))[0], wanted, [None] * len(wanted))
        attempt = self.bind(attempt, problem, StandIns.as_leaves(attempt.parameters, wanted))
        result = self.solve(attempt, problem, differentiates=any(wanted) or not tensors)
        stored.close_leaves(attempt.stand_ins.origins)
        if attempt.seen.others and not tensors:
            raise ValueError(
                "params must hold what is to be differentiated, but it holds nothing, and critic_fn closes "
                "over a trainable module or tensor. Pass that as params, with critic_fn=lambda D, x: D(x)."
            )
        return result.value, by_tensor(result, None, attempt.stand_ins.tensors)

    def bind(self, attempt: Attempt, problem: Problem, stand_ins: StandIns) -> Attempt:
        is_cut = problem.is_split or self.options.backend == "jax"
        if is_cut and stand_ins.asked is None and has_hooked_input(problem, {}):
            raise UnsupportedCritic(
                'The input has a gradient hook, which chunk_size, method="vmap" and backend="jax" would not '
                "apply to the input gradient. Leave out the option, or the hook."
            )
        route = self.route()
        is_large = route.is_large or route.compiles or merge.pays(problem.data, stand_ins.tensors)
        return attempt.bound(stand_ins, route._replace(is_large=is_large, fills_grad=stand_ins.asked is None))

    def solve(self, attempt: Attempt, problem: Problem, *, differentiates: bool) -> Result:
        if problem.is_split:
            refuse_if_unsplittable(attempt, problem)
        if problem.chunk_size:
            return chunks.solve(self.engine(), attempt, problem, differentiates=differentiates)
        return self.engine()(*on_leaves(attempt, problem), differentiates=differentiates)

    # What the JAX oracle does otherwise:

    def route(self) -> Route:
        options, is_deferred = self.options, self.objective.reduction == "none"
        differences = options.second_derivative == "difference"
        return Route(2, differences=differences, compiles=options.compile, is_deferred=is_deferred)

    def engine(self) -> Engine:
        return by_autograd

    def in_transform(self, attempt: Attempt, problem: Problem, tensors: Sequence[Tensor]) -> Outcome:
        # Only `torch.func.grad` makes zeros of None. Otherwise the caller's autograd must meet them itself.
        route = self.route()._replace(is_open_ended=True, prunes="Grad" in private.transforms())
        attempt = attempt.bound(StandIns.of(attempt.parameters, tensors), route)
        refuse_if_unsplittable(attempt, problem)
        result = chunks.with_graph(attempt, problem)
        attempt.modules.wrappers.refuse_transform(sharded=bool(attempt.parameters.units))
        return outcome_of(attempt, problem, result)

    def per_sample(self, attempt: Attempt, problem: Problem) -> Gradients | None:
        """Every sample's gradient at once, if that can be done."""
        return per_sample.by_definition(attempt, problem)


def outcome_of(attempt: Attempt, problem: Problem, result: Result) -> Outcome:
    outcome = Outcome(result.value, result.aux)
    if not problem.objective.advances_state:
        return outcome
    return with_buffers(outcome, attempt.parameters, attempt.modules.at_start.was_written)


def with_buffers(outcome: Outcome, parameters: Parameters, is_written: Callable[[Tensor], bool]) -> Outcome:
    buffers = snapshot.named_buffers(parameters, is_written)
    return Outcome(outcome.value, outcome.aux, buffers)


def by_tensor(
    result: Result, cotangent: Tensor | None, tensors: Sequence[Tensor], *, again: bool = False
) -> Gradients:
    """A dense gradient or None for each of `tensors`."""
    found = dict(zip(result.leaves, result.pullback(cotangent, again=again), strict=False))
    return [None if (g := found.get(tensor)) is None else g.to_dense().to(tensor.dtype) for tensor in tensors]


def is_transformed() -> bool:
    return private.in_transform() or private.in_forward_mode()
