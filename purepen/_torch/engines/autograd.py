"""The default engine: both derivatives by `autograd.grad`, on a graph that is local to the call.

For `method="batch"` this is `torch.func.grad` of the summed scores by other means. It is faster, and takes
the critics that `torch.func` refuses.
"""

import functools
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from purepen._core.errors import UnsupportedCritic, no_path
from purepen._core.evaluation import Cotangent, Evaluation, Output, Term, each
from purepen._core.objectives import Objective
from purepen._core.options import Method
from purepen._core.problem import Problem
from purepen._core.trees import inexact_in
from purepen._torch import arrays as xp
from purepen._torch import derivatives, graph, zeros
from purepen._torch.attach import Pullback
from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.critics import TorchCritic
from purepen._torch.engines import float16, merge
from purepen._torch.engines.engine import Result, run_objective
from purepen._torch.sandbox.leaves import Gradients, Leaves
from purepen._torch.sandbox.restart import Need, Restart
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.state import State
from purepen._torch.settings import NO_CHANGE, autocast_off

T = TypeVar("T")


def solve(
    sandbox: Sandbox, leaves: Leaves, problem: Problem, *, differentiates: bool
) -> tuple[Result, Pullback]:
    backward = Backward(leaves, problem.objective, differentiates=differentiates)
    with torch.set_grad_enabled(differentiates):
        result = run_objective(sandbox, problem, functools.partial(AutogradCritic, backward))
    backward.value = result.value
    return result, backward


class Backward:
    """The pullback of `value`, whose graph may have been cut for float16 or to merge two passes.

    `zeros` tells, by a leaf's id, that it gets zeros if it gets nothing else, and whether they are sparse.
    """

    def __init__(self, leaves: Leaves, objective: Objective, *, differentiates: bool) -> None:
        self.leaves, self.differentiates = leaves, differentiates
        self.with_loss = objective.scored if objective.has_loss else ()
        self.zeros: dict[int, bool] = {}
        self.value: Tensor | None = None
        self.scaled: list[float16.Scaled] = []
        self.merges: list[merge.Merge] = []

    def __call__(self, cotangent: Tensor | None, *, again: bool) -> Gradients:
        found = self._pulled(cotangent, again=again)
        if self.zeros:
            found += [None] * (len(self.leaves.tensors) - len(found))
            for index, leaf in enumerate(self.leaves.tensors):
                if found[index] is None and id(leaf) in self.zeros:
                    nothing = torch.zeros_like(leaf)
                    found[index] = nothing.to_sparse(1) if self.zeros[id(leaf)] else nothing
        return found

    def _pulled(self, cotangent: Tensor | None, *, again: bool) -> Gradients:
        leaves, value, scaled, merges = self.leaves, self.value, self.scaled, self.merges
        if not again:
            self.value, self.scaled, self.merges = None, [], []
        if value is None or not value.requires_grad or not leaves.tensors:
            return []
        muted = private.hooks_muted(leaves.tensors) if leaves.is_shared else NO_CHANGE
        try:
            with autocast_off(value.device), muted:
                if scaled:
                    return float16.pull(value, cotangent, scaled, leaves.tensors)
                start = torch.ones_like(value) if cotangent is None else cotangent
                outputs, starts = zip(*merge.roots(merges, value, start), strict=True)
                del merges  # so that the pass can free their cotangents as it goes
                return private.gradients(
                    outputs, leaves.tensors, starts, keep=again or leaves.is_shared, record=False
                )
        except RuntimeError as error:
            derivatives.explain_if_missing(error)
            raise


class AutogradCritic(TorchCritic):
    def __init__(
        self, backward: Backward, sandbox: Sandbox, evaluation: Evaluation, method: Method, state: State
    ) -> None:
        super().__init__(sandbox, evaluation, method, state)
        self.backward = backward
        self._inputs: list[Tensor] = []

    def output(self, x: list[Tensor], arrays: list[Tensor]) -> Output:
        with torch.enable_grad():
            x = self._tracked(x)
            output = super().output(x, arrays)
        scores = each(output.scores)
        if not graph.reaches(self._inspect(inexact_in(xp, output) if output.whole else scores), x):
            raise no_path()
        if not self.backward.differentiates:
            return xp.tree_map(Tensor.detach, output)
        if self.sandbox.seen.float16:
            scale = float16.inner_scale(scores, list(map(torch.ones_like, scores)), x)
            return float16.cut_output(self.backward.scaled, output, scale)
        return output

    def differentiate(
        self, term: Term[T], x: list[Tensor], arrays: list[Tensor], cotangent: Cotangent | None = None
    ) -> T:
        if self.method == "vmap" and Need.FLOAT16 not in self.sandbox.needs:
            return super().differentiate(
                functools.partial(self._after_torch_func, term), x, arrays, cotangent
            )
        # Float16 needs a trial pass through the graph, so there the vmapped critic is differentiated.
        may_merge = self.sandbox.rules.merging and not any(leaf.requires_grad for leaf in x)
        with torch.enable_grad():
            x = self._tracked(x)
            output = self.by_method(functools.partial(self.forward, order=2), x, arrays)
        with autocast_off(x[0].device):
            gradients, output = self._first_pass(output, x, cotangent, may_merge=may_merge)
        return term(gradients, output)

    def _after_torch_func(self, term: Term[T], gradients: list[Tensor], output: Output) -> T:
        if self.sandbox.seen.float16:
            raise Restart(Need.FLOAT16)
        self._inspect(inexact_in(xp, (output, gradients)))
        return term(gradients, output)

    def _first_pass(
        self, output: Output, x: list[Tensor], cotangent: Cotangent | None, *, may_merge: bool
    ) -> tuple[list[Tensor], Output]:
        backward, seen = self.backward, self.sandbox.seen
        again = backward.differentiates
        outputs = [array for array in each(output.scores) if array.requires_grad]
        if not outputs:
            raise no_path()
        weights = [(cotangent or torch.ones_like)(array) for array in outputs]
        nodes = self._inspect(inexact_in(xp, output)) if seen.hidden else []
        if seen.float16:
            scale = float16.inner_scale(outputs, weights, x)
            weights = [weight * scale.to(weight.dtype) for weight in weights]
        if custom := derivatives.custom_nodes(nodes) if again else []:
            weights, checks = self._tracked(weights), derivatives.CustomFunctions()
            checks.check_first_pass(custom)

        if again and seen.pruned and self.evaluation.place not in backward.with_loss:
            self._note_zeros(outputs, x)

        merged = merge.Merge(output.scores, x, seen) if may_merge and again else None
        with merged.listening() if merged else NO_CHANGE:
            found = private.gradients(outputs, x, weights, keep=again, record=again)
        if merged and merged.obstacle:
            seen.obstacle = merged.obstacle
        elif merged:
            backward.merges.append(merged)
            output = output._replace(scores=merged.scores)
        if all(gradient is None for gradient in found):
            raise no_path()
        gradients = [torch.zeros_like(leaf) if g is None else g for g, leaf in zip(found, x, strict=True)]
        if custom:  # a backward may read a tensor that its forward did not
            checks.check_second_pass(derivatives.custom_nodes(self._inspect([*outputs, *gradients])))
        if seen.float16:
            output = float16.cut_output(backward.scaled, output, scale)
            gradients = float16.cut_gradients(backward.scaled, gradients, scale)
        return gradients, output

    def _note_zeros(self, scores: list[Tensor], x: list[Tensor]) -> None:
        leaves, sparse = self.backward.leaves, self.sandbox.modules.sparse
        if self.sandbox.rules.fills_grad:
            for leaf in graph.leaves_among(zeros.behind_gradient(scores, x, zeros.marked)):
                self.backward.zeros[id(leaf)] = id(leaves.original_of(leaf)) in sparse

    def _inspect(self, tensors: Sequence[Tensor]) -> list[Node]:
        """The nodes behind `tensors`. Trainable tensors among them that the sandbox did not see are added."""
        nodes, leaves = graph.nodes_behind(tensors), self.backward.leaves
        known = set(map(id, self._inputs))
        unseen = [leaf for leaf in graph.leaves_among(nodes) if leaf not in leaves and id(leaf) not in known]
        if unseen and not self.sandbox.parameters.overruled.isdisjoint(map(id, unseen)):
            raise UnsupportedCritic(
                "params stands in for a module's tensor, but critic_fn uses that tensor where it cannot be "
                "replaced: on another thread, in an extension, or through a Function's apply that it holds "
                "by name. Call Function.apply afresh, or load the values into the module and pass None."
            )
        if unseen and self.backward.differentiates:
            leaves.adopt(unseen)
        return nodes

    def _tracked(self, tensors: list[Tensor]) -> list[Tensor]:
        tracked = list(map(graph.tracked, tensors))
        self._inputs += tracked
        return tracked
