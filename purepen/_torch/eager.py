"""Input gradients by `autograd.grad` with the rules, on a graph that is local to the call.

For `method="batch"` this is `definition.py`'s gradient of the summed scores by other means. It is faster, and
takes the critics that `torch.func` refuses.
"""

import functools
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from purepen._core.arrays import Array
from purepen._core.errors import no_path
from purepen._core.evaluation import Cotangent, Evaluation, Output, Term, each
from purepen._core.options import Method
from purepen._core.trees import inexact_in
from purepen._torch import arrays as xp
from purepen._torch import float16, graph
from purepen._torch.attempt import Attempt
from purepen._torch.backward import merge, narrow, pruning, zeros
from purepen._torch.backward.merge import Merge
from purepen._torch.backward.second import Backward
from purepen._torch.compat import messages, private
from purepen._torch.critics import TorchCritic
from purepen._torch.forward.survey import survey
from purepen._torch.functions import checks
from purepen._torch.graph import Subgraph
from purepen._torch.rules.hooks import Hooks
from purepen._torch.rules.table import rules_for
from purepen._torch.settings import autocast_off
from purepen._torch.traits import Restart

T = TypeVar("T")


class EagerCritic(TorchCritic):
    def __init__(self, backward: Backward, attempt: Attempt, evaluation: Evaluation, method: Method) -> None:
        super().__init__(attempt, evaluation, method)
        self.backward = backward

    def output(self, x: list[Tensor], arrays: list[Tensor]) -> Output:
        """`x` needs no gradient here, so a frozen backbone keeps no activations."""
        backward, attempt = self.backward, self.attempt
        has_graph = backward.differentiates or attempt.traits.inner_gradient or self.evaluation.is_split
        with torch.set_grad_enabled(has_graph):
            output = super().output(backward.tracked(x) if attempt.traits.inner_gradient else x, arrays)
        survey(attempt, part := backward.leaves.read(tensors := self._differentiable(output)), 1)
        if not backward.differentiates:
            return xp.tree_map(Tensor.detach, output)
        backward.keep_rewritten_weights(tensors)
        if attempt.seen.float16:
            scores = each(output.scores)
            with backward.guarded():
                first = part.first_activation(x[0].shape[0])
                scale = float16.inner_scale(scores, list(map(torch.ones_like, scores)), first)
            return float16.cut_output(backward.scaled, output, scale)
        return output

    def differentiate(
        self, term: Term[T], x: list[Tensor], arrays: list[Tensor], cotangent: Cotangent | None = None
    ) -> T:
        if self.method == "vmap" and not self.attempt.traits.float16:
            return super().differentiate(
                functools.partial(self._after_torch_func, term), x, arrays, cotangent
            )
        is_constant = not any(map(xp.is_trainable, x))
        with torch.enable_grad():
            x = self.backward.tracked(x)
            if self.method == "batch":
                output = self.forward(x, arrays, order=2)
            else:  # float16 needs a trial pass through the graph, so the vmapped critic is differentiated
                output = self.vmapped(functools.partial(self.forward, order=2), x, arrays)
        with autocast_off(x[0].device), self.backward.guarded():
            gradients, output = self._input_gradients(output, x, cotangent, is_constant=is_constant)
        if self.attempt.inputs:
            gradients = list(map(self._after_hooks, gradients, x))
        return term(gradients, output)

    def _after_hooks(self, gradient: Tensor, leaf: Tensor) -> Tensor:
        """Apply the gradient hooks of the caller's tensor, for which the leaf stands."""
        own = self.attempt.stand_ins.origins.get(leaf)
        if own is None or not private.hooks_of(own):
            return gradient
        return _gradients([own], [own], [gradient], keep=True, record=self.backward.differentiates)[0]

    def _input_gradients(
        self, output: Output, x: list[Tensor], cotangent: Cotangent | None, *, is_constant: bool
    ) -> tuple[list[Tensor], Output]:
        backward, attempt, seen = self.backward, self.attempt, self.attempt.seen
        if not (scores := [array for array in each(output.scores) if array.requires_grad]):
            raise no_path()
        custom = survey(attempt, part := backward.leaves.read(scores), 2)
        weights = list(map(cotangent or torch.ones_like, scores))
        if seen.float16:
            scale = float16.inner_scale(scores, weights, x)
            weights = [weight * scale.to(weight.dtype) for weight in weights]

        if not backward.differentiates:
            gradients = _gradients(scores, x, weights, keep=False, record=False)
        else:
            if custom:
                weights, functions = backward.tracked(weights), checks.CustomFunctions()
                functions.check_first_pass(custom)
            is_scored = self.evaluation.place in backward.objective.scored
            may_merge = is_scored and is_constant and attempt.route.is_large and self.method == "batch"
            may_merge = may_merge and not attempt.traits.inner_gradient
            merged = merge.Merge(output.scores, x, part, seen) if may_merge else None
            gradients = self._with_rules(scores, x, weights, part, merged)
            if custom:  # a backward may read a tensor that its forward did not
                later = checks.custom_nodes(backward.leaves.read(gradients).nodes)
                functions.check_second_pass(custom + later)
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

    def _with_rules(
        self,
        scores: list[Tensor],
        x: list[Tensor],
        weights: list[Tensor],
        part: Subgraph,
        merged: Merge | None,
    ) -> list[Tensor]:
        """The input gradients, with a graph. The pass frees the forward graph if no later one needs that."""
        objective, place = self.backward.objective, self.evaluation.place
        is_large, has_functions = self.attempt.route.is_large, bool(objective.functions)
        is_used = place in objective.scored or place in objective.kept
        if has_functions:  # which may use a tensor that the critic stored in this pass
            keep = True
        elif merged and not merged.obstacle:
            keep = merged.needs_graph or bool(objective.kept)
        else:
            keep = (
                is_used
                or not is_large
                or self.attempt.seen.float16
                or not zeros.stays_out(part, part.edges(x))
            )
        # On a small critic, dropping zeros pays only if the second pass then stays out of the forward graph.
        # A convolution without its rule would then send None in their place, which a hook does not expect.
        prunes, takes_all = is_large or not is_used, is_large or self.attempt.seen.hook
        rules = rules_for(is_last=not has_functions, prunes=prunes, is_large=takes_all)
        try:
            with Hooks(rules) as hooks:
                hooks.special = merged.rules if merged else {}
                hooks.put_on(part.nodes)
                if is_large and not self.attempt.seen.hook and (first := narrow.first_layer(part, x)):
                    (g,) = _gradients(scores, [GradientEdge(first, 0)], weights, keep=keep, record=True)
                    rule = hooks.special.get(first) or rules[type(first)]
                    gradients = [narrow.input_gradient(first, rule, g, x[0])]
                else:
                    gradients = _gradients(scores, x, weights, keep=keep, record=True)
        finally:
            if merged:
                merged.forget_graph()
        if hooks.pruned and objective.shows_gradients:  # the user's loss may differentiate them again
            order = pruning.parents_first([*part.nodes, *part.ends])
            found = pruning.with_zeros(gradients, part.edges(x), order, hooks.pruned, {})
            if older := self.backward.leaves.older:  # whose tensors the graph does not know
                self.backward.owe_zeros(older & part.behind(hooks.pruned), place)
            return [gradient for gradient in found if gradient is not None]
        self.backward.owe_zeros(hooks.pruned or (), place)
        return gradients

    def pruning_inside(self, sources: list[Tensor]) -> None:
        self.backward.owe_zeros(graph.edges(sources), self.evaluation.place)

    def _after_torch_func(self, term: Term[T], gradients: list[Tensor], output: Output) -> T:
        if self.attempt.seen.float16:
            raise Restart("float16")
        self.backward.leaves.read([*self._differentiable(output), *gradients])
        return term(gradients, output)

    def _differentiable(self, output: Output) -> list[Tensor]:
        if not output.whole:
            return each(output.scores)
        return inexact_in(xp, output)


def _gradients(
    scores: list[Tensor], x: Sequence[Array], weights: list[Tensor], *, keep: bool, record: bool
) -> list[Tensor]:
    try:
        found = private.gradients(scores, x, weights, keep=keep, record=record)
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
    return [torch.zeros_like(leaf) if g is None else g for g, leaf in zip(found, x, strict=True)]
