"""One call for a torch critic under `backend="jax"`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._bridge.torch_to_jax import engine, opaque, suspects
from purepen._core.evaluate import take
from purepen._core.problem import Problem
from purepen._core.stats import Outcome
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.attempt import Attempt, Passes
from purepen._torch.call import TorchCall, by_tensor
from purepen._torch.compat import private
from purepen._torch.critics import TorchCritic
from purepen._torch.engine import Engine, Result
from purepen._torch.route import Route
from purepen._torch.split import per_sample
from purepen._torch.split.per_sample import Gradients
from purepen._torch.state.stand_ins import StandIns


class OracleCall(TorchCall):
    """A call that runs the critic as the torch backend does, without its rules or derivatives."""

    refuses_other_gradients = True

    def solve(self, attempt: Attempt, problem: Problem, *, differentiates: bool) -> Result:
        if not self.refuses_other_gradients:
            return super().solve(attempt, problem, differentiates=differentiates)
        seen = attempt.seen
        seen.custom_calls, seen.hooks = [], []
        result = super().solve(attempt, problem, differentiates=differentiates)
        if problem.method == "vmap" and seen.custom:  # under vmap a Function's arguments cannot be had
            batch = take(xp, problem.batches[0], problem.samples[0], 0, 1)
            with torch.enable_grad(), attempt.generators.forked(), attempt.block(Passes.TRIAL) as attempt:
                TorchCritic(attempt, problem.evaluations[0], "batch").output(
                    list(map(graph.tracked, batch.x)), batch.arrays
                )
        calls, hooks, seen.custom_calls, seen.hooks = seen.custom_calls, seen.hooks, None, None
        with torch.enable_grad():
            suspects.refuse_other_gradients(calls, hooks)
        return result

    def route(self) -> Route:
        return Route(0)

    def engine(self) -> Engine:
        return engine.solve

    def in_transform(self, attempt: Attempt, problem: Problem, tensors: Sequence[Tensor]) -> Outcome:
        outcome = opaque.evaluate(self, attempt, problem, tensors)
        attempt.modules.wrappers.refuse_transform(sharded=bool(attempt.parameters.units))
        return outcome

    def per_sample(self, attempt: Attempt, problem: Problem) -> Gradients | None:
        """Pull one sample at a time from a vmapped recording, whose dropout masks are the torch backend's."""
        if private.in_transform() or not problem.objective.is_mean_of_samples:
            return None
        parameters, problem = attempt.parameters, problem._replace(method="vmap")
        attempt = self.bind(attempt, problem, StandIns.as_leaves(parameters, parameters.asked_for()))
        result = self.solve(attempt, problem, differentiates=True)
        one_hot = torch.eye(len(result.value), dtype=result.value.dtype, device=result.value.device)
        return per_sample.stacked(
            [by_tensor(result, row, attempt.stand_ins.tensors, again=True) for row in one_hot], parameters
        )
