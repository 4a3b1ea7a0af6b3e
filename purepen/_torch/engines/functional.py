"""The definition itself: both derivatives by `torch.func`. `method="vmap"` runs this where it can."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.evaluate import by_sample
from purepen._core.problem import Problem
from purepen._core.trees import arrays_in, with_arrays
from purepen._torch import arrays as xp
from purepen._torch import definition, zeros
from purepen._torch.attach import Pullback
from purepen._torch.compat import messages
from purepen._torch.critics import TorchCritic, refusals_explained
from purepen._torch.derivatives import RefusedByVmap, explain_if_missing
from purepen._torch.engines.engine import Result, run_objective
from purepen._torch.sandbox.leaves import Gradients, Leaves
from purepen._torch.sandbox.restart import Need, Restart
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.state import State
from purepen._torch.settings import autocast_off


def can_take(sandbox: Sandbox, problem: Problem) -> bool:
    """A search for unused parameters needs autograd's graph, and so does a finite difference's check.

    A function of the user's may keep state, so it must run once, and on plain tensors.
    """
    needs_autograd = any(
        need in sandbox.needs for need in (Need.AUTOGRAD, Need.FLOAT16, Need.PARAMETER_COPIES)
    )
    fits = problem.objective.takes_input_gradient and not sandbox.modules.wrappers.finds_unused
    return fits and not needs_autograd and not problem.objective.functions


def solve(
    sandbox: Sandbox, leaves: Leaves, problem: Problem, *, differentiates: bool
) -> tuple[Result, Pullback]:
    inputs = sandbox.tensors, problem.batches, problem.scalars
    wanted = list({id(t): t for t in arrays_in(xp, inputs) if isinstance(t, Tensor) and t in leaves}.values())
    layouts, reached = [], set[int]()

    def penalty(chosen: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        by_id = dict(zip(map(id, wanted), chosen, strict=True))
        if differentiates:
            zeros.note_gradients(by_id, reached)
        tensors, batches, scalars = xp.tree_map(lambda leaf: by_id.get(id(leaf), leaf), inputs)
        inner = problem._replace(batches=batches, scalars=scalars)
        value, aux, _ = run_objective(sandbox.bound(tensors, leaves, sandbox.rules), inner, TorchCritic)
        layouts.append(xp.tree_map(lambda _: 0, aux))
        return value, arrays_in(xp, aux)

    chosen, vjp = [leaf.detach() for leaf in wanted], None
    leaves.is_closed = differentiates
    try:
        with torch.set_grad_enabled(differentiates):
            if differentiates and wanted:
                value, vjp, constants = definition.value_and_pullback(penalty, chosen)
            else:
                value, constants = penalty(chosen)
    except (RefusedByVmap, RuntimeError) as error:
        if differentiates and (isinstance(error, RefusedByVmap) or messages.is_refusal_by_transform(error)):
            raise Restart(Need.AUTOGRAD) from None
        raise
    leaves.is_closed = False
    if sandbox.seen.float16:
        raise Restart(Need.FLOAT16)
    if differentiates and value.requires_grad:  # a trainable tensor got in unseen
        raise Restart(Need.AUTOGRAD)

    def pullback(cotangent: Tensor | None, *, again: bool) -> Gradients:
        if vjp is None:
            return []
        start = torch.ones_like(value) if cotangent is None else cotangent
        try:
            with autocast_off(value.device):
                (found,) = vjp(start, retain_graph=again, create_graph=False)
        except RuntimeError as error:
            explain_if_missing(error)
            raise
        by_id = dict(zip(map(id, wanted), found, strict=True))
        return [by_id[id(leaf)] if id(leaf) in reached else None for leaf in leaves.tensors]

    return Result(value, with_arrays(xp, layouts[0], iter(constants)), State()), pullback


def per_sample_grads(sandbox: Sandbox, problem: Problem, wanted: Sequence[bool]) -> Gradients:
    """One for each of `sandbox.tensors` that is `wanted`, else None."""

    def penalty(chosen: list[Tensor], arrays: list[Tensor]) -> Tensor:
        alone = problem._replace(batches=with_arrays(xp, problem.batches, iter(arrays)), method="batch")
        bound = sandbox.bound(spread(chosen, wanted, sandbox.tensors), sandbox.leaves, sandbox.rules)
        return run_objective(bound, alone, TorchCritic).value.sum()

    samples = arrays_in(xp, by_sample(xp, problem.batches, problem.samples[0]))
    with refusals_explained(), warnings.catch_warnings():
        # vmap loops over some ops in torch's own double backward formulas, which no caller can help.
        warnings.filterwarnings("ignore", "There is a performance drop")
        found = definition.per_sample_grads(penalty, select(sandbox.tensors, wanted), samples)
    return spread(found, wanted, [None] * len(wanted))


def select(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    return [tensor for tensor, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]


def spread(chosen: Sequence[Tensor], wanted: Sequence[bool], others: Sequence[Tensor | None]) -> Tree:
    """The inverse of `select`, with `others` in the gaps."""
    remaining = iter(chosen)
    return [next(remaining) if is_wanted else other for is_wanted, other in zip(wanted, others, strict=True)]
