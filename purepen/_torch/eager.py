"""The default engine: both derivatives by `autograd.grad`, on a graph that is local to the call.

For `method="batch"` this is `definition.py`'s gradient of the summed scores by other means. It is faster, and
takes the critics that `torch.func` refuses.
"""

import functools
from typing import TypeVar

import torch
from torch import Tensor

from purepen._core.errors import no_path
from purepen._core.evaluation import Cotangent, Evaluation, Output, Term, each
from purepen._core.options import Method
from purepen._core.problem import Problem
from purepen._core.trees import inexact_in
from purepen._torch import arrays as xp
from purepen._torch import float16, merge
from purepen._torch.backward import Backward
from purepen._torch.compat import messages, private
from purepen._torch.critics import TorchCritic
from purepen._torch.engine import Result, block_for, run_objective
from purepen._torch.functions import checks
from purepen._torch.plan import Again
from purepen._torch.run import Run
from purepen._torch.settings import NO_CHANGE, autocast_off

T = TypeVar("T")


def solve(run: Run, problem: Problem, *, differentiates: bool) -> Result:
    with block_for(run, problem) as run, torch.set_grad_enabled(differentiates):
        backward = Backward(run, problem, differentiates=differentiates)
        value, aux = run_objective(run, problem, functools.partial(EagerCritic, backward))
        leaves, pullback = backward.of(value)
    return Result(value if value is None else value.detach(), aux, leaves, pullback)


class EagerCritic(TorchCritic):
    def __init__(self, backward: Backward, run: Run, evaluation: Evaluation, method: Method) -> None:
        super().__init__(run, evaluation, method)
        self.backward = backward

    def output(self, x: list[Tensor], arrays: list[Tensor]) -> Output:
        """`x` needs no gradient here, so a frozen backbone keeps no activations."""
        backward = self.backward
        has_graph = backward.differentiates or self.run.plan.inner_gradient or self.evaluation.is_split
        with torch.set_grad_enabled(has_graph):
            output = super().output(backward.tracked(x) if self.run.plan.inner_gradient else x, arrays)
        part = backward.leaves.read(tensors := self._differentiable(output))
        if not backward.differentiates:
            return xp.tree_map(Tensor.detach, output)
        backward.keep_rewritten_weights(tensors)
        if self.run.seen.float16:
            scores = each(output.scores)
            with backward.guarded():
                first = part.first_activation(x[0].shape[0])
                scale = float16.inner_scale(scores, list(map(torch.ones_like, scores)), first)
            return float16.cut_output(backward.scaled, output, scale)
        return output

    def differentiate(
        self, term: Term[T], x: list[Tensor], arrays: list[Tensor], cotangent: Cotangent | None = None
    ) -> T:
        if self.method == "vmap" and not self.run.plan.float16:
            if self.run.rules.fills_grad:  # so that the graph shows which zeros are owed
                x = self.backward.tracked(x)
            after = functools.partial(self._after_torch_func, term, x)
            return super().differentiate(after, x, arrays, cotangent)
        # Float16 needs a trial pass through the graph, so there the vmapped critic is differentiated.
        may_merge = self.run.rules.merging and not any(leaf.requires_grad for leaf in x)
        with torch.enable_grad():
            x = self.backward.tracked(x)
            if self.method == "batch":
                output = self.forward(x, arrays, order=2)
            else:
                output = self.vmapped(functools.partial(self.forward, order=2), x, arrays)
        with autocast_off(x[0].device), self.backward.guarded():
            gradients, output = self._input_gradients(output, x, cotangent, may_merge=may_merge)
        return term(gradients, output)

    def _input_gradients(
        self, output: Output, x: list[Tensor], cotangent: Cotangent | None, *, may_merge: bool
    ) -> tuple[list[Tensor], Output]:
        backward, seen = self.backward, self.run.seen
        again, scores = (
            backward.differentiates,
            [array for array in each(output.scores) if array.requires_grad],
        )
        if not scores:
            raise no_path()
        weights = [(cotangent or torch.ones_like)(array) for array in scores]
        if seen.float16:
            scale = float16.inner_scale(scores, weights, x)
            weights = [weight * scale.to(weight.dtype) for weight in weights]
        part = backward.read(scores, x, self.evaluation.place)
        if custom := checks.custom_nodes(part.parents) if again else []:
            weights, functions = backward.tracked(weights), checks.CustomFunctions()
            functions.check_first_pass(custom)

        merged = merge.Merge(output.scores, x, part, seen) if may_merge and again else None
        try:
            with merged.listening() if merged else NO_CHANGE:
                found = private.gradients(scores, x, weights, keep=again, record=again)
        except RuntimeError as error:
            if messages.is_about_a_freed_graph(error):
                raise ValueError(
                    "critic_fn's own autograd.grad or backward() has freed the graph from its input to its "
                    "score. Have it return the score alone, and take the gradient from gradient_loss; or "
                    "pass create_graph=True there."
                ) from error
            raise
        if all(gradient is None for gradient in found):
            raise no_path()
        gradients = [torch.zeros_like(leaf) if g is None else g for g, leaf in zip(found, x, strict=True)]

        if custom:  # a backward may read a tensor that its forward did not
            functions.check_second_pass(custom + checks.custom_nodes(backward.leaves.read(gradients).parents))
        backward.keep_rewritten_weights([*self._differentiable(output), *gradients])
        if merged and merged.obstacle:
            seen.obstacle = merged.obstacle
        elif merged:
            backward.merges.append(merged)
            output = output._replace(scores=merged.scores)
        if seen.float16:
            output = float16.cut_output(backward.scaled, output, scale)
            gradients = float16.cut_gradients(backward.scaled, gradients, scale)
        return gradients, output

    def _after_torch_func(self, term: Term[T], x: list[Tensor], gradients: list[Tensor], output: Output) -> T:
        if self.run.seen.float16:
            raise Again("float16")
        self.backward.read(each(output.scores), x, self.evaluation.place)
        self.backward.leaves.read([*self._differentiable(output), *gradients])
        return term(gradients, output)

    def _differentiable(self, output: Output) -> list[Tensor]:
        if not output.whole:
            return each(output.scores)
        return inexact_in(xp, output)
