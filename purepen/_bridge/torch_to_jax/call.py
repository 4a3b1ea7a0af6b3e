"""One call for a torch critic under `backend="jax"`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._bridge.torch_to_jax import engine, opaque, suspects
from purepen._core.evaluate import take
from purepen._core.problem import Problem
from purepen._core.stats import Outcome
from purepen._torch import arrays as xp
from purepen._torch import graph, per_sample
from purepen._torch.attach import Pullback
from purepen._torch.call import TorchCall
from purepen._torch.compat import private
from purepen._torch.critics import TorchCritic
from purepen._torch.engines.engine import Engine
from purepen._torch.sandbox.leaves import Gradients, Leaves
from purepen._torch.sandbox.mode import Rules
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.state import State


class OracleCall(TorchCall):
    """It shares the torch backend's sandbox, and none of its rules or derivatives."""

    refuses_other_gradients = True

    def solve(
        self, sandbox: Sandbox, leaves: Leaves, problem: Problem, *, differentiates: bool
    ) -> tuple[Outcome, Pullback]:
        if not self.refuses_other_gradients:
            return super().solve(sandbox, leaves, problem, differentiates=differentiates)
        seen = sandbox.seen
        seen.custom_calls, seen.hooks = [], []
        solved = super().solve(sandbox, leaves, problem, differentiates=differentiates)
        if problem.method == "vmap" and seen.hidden:  # under vmap a Function's arguments cannot be had
            batch = take(xp, problem.batches[0], problem.samples[0], 0, 1)
            with torch.enable_grad(), sandbox.generators.forked():
                critic = TorchCritic(sandbox, problem.evaluations[0], "batch", State())
                critic.output(list(map(graph.tracked, batch.x)), batch.arrays)
        calls, hooks, seen.custom_calls, seen.hooks = seen.custom_calls, seen.hooks, None, None
        with torch.enable_grad():
            suspects.refuse_other_gradients(calls, hooks)
        return solved

    def rules(self) -> Rules:
        return Rules(0)

    def engine(self, sandbox: Sandbox, problem: Problem) -> Engine:
        return engine.solve

    def in_transform(self, sandbox: Sandbox, problem: Problem, tensors: Sequence[Tensor]) -> Outcome:
        sandbox.modules.wrappers.refuse_transform(sharded=bool(sandbox.parameters.units))
        return opaque.evaluate(self, sandbox, problem, tensors)

    def per_sample(self, sandbox: Sandbox, problem: Problem) -> Gradients | None:
        """Pull one sample at a time from a vmapped recording, whose dropout masks are the torch backend's."""
        if private.in_transform() or not problem.objective.is_mean_of_samples:
            return None
        tensors, problem = sandbox.parameters.tensors, problem._replace(method="vmap")
        sandbox, leaves = self.bind(sandbox, problem, tensors, sandbox.parameters.asked_for(), tracks=False)
        result, pullback = self.solve(sandbox, leaves, problem, differentiates=True)
        one_hot = torch.eye(len(result.value), dtype=result.value.dtype, device=result.value.device)
        rows = [leaves.by_tensor(pullback(row, again=True), tensors, sandbox.tensors) for row in one_hot]
        return per_sample.stacked(rows, sandbox)
