"""The default engine: both derivatives on a graph that is local to the call.

For `method="batch"` this is `torch.func.grad` of the summed scores by other means. `autograd.grad` is
faster, and takes the critics that `torch.func` refuses.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from purepen._calling import Caller, Scores, each
from purepen._errors import no_path
from purepen._pieces import Piece, evaluate
from purepen._readings import Seeds
from purepen._torch import arrays as xp
from purepen._torch import float16, graph, merge, private, rng
from purepen._torch.call import Call, Solution, critics_for
from purepen._torch.critics import FuncCritic
from purepen._torch.isolation import Buffers
from purepen._torch.private import Node
from purepen._torch.settings import autocast_off


def solve(call: Call, piece: Piece, differentiates: bool) -> Solution:
    plan, tape = call.job.plan, Tape(call, differentiates)
    critics, buffers = critics_for(
        plan, call.job.callers, lambda caller, buffers: EagerCritic(tape, caller, buffers)
    )
    if callable(plan.loss):
        plan = plan._replace(loss=call.sandbox.watched(plan.loss, frozen=not piece.last))
    with torch.set_grad_enabled(differentiates):
        outcome = evaluate(xp, critics, plan, piece)
    tape.value = outcome.value
    named = call.sandbox.named_buffers(buffers) if plan.goal == "critic-loss" else {}
    return Solution(outcome, tape.pull, named)


class Tape:
    """The graph of one piece, with the places where it was cut to treat a part specially."""

    def __init__(self, call: Call, differentiates: bool) -> None:
        self.call, self.differentiates = call, differentiates
        self.value: Any = None
        self.cuts: list[float16.Cut] = []
        self.merges: list[merge.Merge] = []

    def pull(self, cotangent: Tensor | None, again: bool) -> list[Tensor | None]:
        sources, value = self.call.sources, self.value
        if not again:
            self.value = None
        if not value.requires_grad or not sources.leaves:
            return []
        again = again or bool(sources.escaped)  # one may lie behind a graph of the caller's
        try:
            with autocast_off(value.device), private.hooks_muted(sources.escaped):
                if self.cuts:
                    return float16.pull(value, cotangent, self.cuts, sources.leaves)
                merge.prepare(self.merges, value, cotangent)
                start = torch.ones_like(value) if cotangent is None else cotangent
                return private.gradients([value], sources.leaves, [start], keep=again, record=False)
        except RuntimeError as error:
            if explained := graph.missing_derivative(error):
                raise explained from error
            raise
        finally:
            if self.value is None:
                self.cuts, self.merges = [], []


class EagerCritic(FuncCritic):
    def __init__(self, tape: Tape, caller: Caller, buffers: Buffers) -> None:
        super().__init__(tape.call.sandbox, caller, tape.call.request.method, buffers)
        self.tape = tape
        self._leaves: list[Tensor] = []

    def scores(self, x: list[Tensor], arrays: list[Tensor]) -> Scores:
        with torch.enable_grad():
            x = self._tracked(x)
            scores = super().scores(x, arrays)
            if {get_gradient_edge(leaf).node for leaf in x}.isdisjoint(self._inspect(each(scores))):
                raise no_path()
        if self.sandbox.watch.saw_float16 and self.tape.differentiates:
            scale = float16.inner_scale(each(scores), [torch.ones_like(array) for array in each(scores)], x)
            return float16.cut_scores(self.tape.cuts, scores, scale)
        return scores if self.tape.differentiates else xp.tree_map(Tensor.detach, scores)

    def gradients(
        self, x: list[Tensor], arrays: list[Tensor], seeds: Seeds | None
    ) -> tuple[Scores, list[Tensor]]:
        if self.method == "vmap" and seeds is None:
            before, buffers = rng.State(x[0].device), dict(self.buffers)
            scores, gradients = super().gradients(x, arrays, seeds)
            if not self.sandbox.watch.saw_float16:
                self._inspect([*each(scores), *gradients])
                return scores, gradients
            # Float16 needs a trial pass through the graph, so differentiate the vmapped critic instead.
            before.restore()
            self.buffers.clear()
            self.buffers.update(buffers)
        may_merge = merge.wanted(self.method, self.tape.call.job.plan) and not any(
            leaf.requires_grad for leaf in x
        )
        with torch.enable_grad():
            x = self._tracked(x)
            scores = self.by_method(functools.partial(self.forward, twice=True), x, arrays)
        with autocast_off(x[0].device):
            return self._differentiate(scores, x, seeds, may_merge=may_merge)

    def _differentiate(
        self, scores: Scores, x: list[Tensor], seeds: Seeds | None, *, may_merge: bool
    ) -> tuple[Scores, list[Tensor]]:
        tape = self.tape
        outputs = [array for array in each(scores) if array.requires_grad]
        if not outputs:
            raise no_path()
        weights = [(seeds or torch.ones_like)(array) for array in outputs]
        nodes = self._inspect(outputs)
        custom = graph.custom_nodes(nodes) if tape.differentiates else []
        half = self.sandbox.watch.saw_float16
        if half:
            scale = float16.inner_scale(outputs, weights, x)
            weights = [weight * scale.to(weight.dtype) for weight in weights]
        if custom:  # their check needs a differentiable gradient to arrive at each
            weights = self._tracked(weights)
            for node in custom:
                graph.insist_on_second_derivative(node)
        # A hook would see the penalty's cotangents, and never the loss's.
        if may_merge and tape.differentiates and not half and not self.sandbox.watch.saw_hook:
            scores = merge.arrange(tape.merges, scores, x, nodes)

        found = private.gradients(outputs, x, weights, keep=tape.differentiates, record=tape.differentiates)
        if all(gradient is None for gradient in found):
            raise no_path()
        gradients = [torch.zeros_like(leaf) if g is None else g for g, leaf in zip(found, x, strict=True)]
        if custom:  # a backward may read a tensor that its forward did not
            self._inspect(gradients)
        if half:
            return float16.cut_scores(tape.cuts, scores, scale), float16.cut_gradients(
                tape.cuts, gradients, scale
            )
        return scores, gradients

    def _inspect(self, tensors: Sequence[Tensor]) -> list[Node]:
        nodes = graph.nodes_behind(tensors)
        if self.tape.differentiates:
            self.tape.call.sources.adopt(nodes, self._leaves)
        return nodes

    def _tracked(self, tensors: list[Tensor]) -> list[Tensor]:
        tracked = [tensor if tensor.requires_grad else tensor.detach().requires_grad_() for tensor in tensors]
        self._leaves += tracked
        return tracked
