"""Each sample's own parameter gradient."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.evaluate import by_sample, measure
from purepen._core.problem import Problem
from purepen._core.trees import arrays_in, with_arrays
from purepen._torch import arrays as xp
from purepen._torch import definition, graph
from purepen._torch.attempt import Attempt, Passes
from purepen._torch.compat import private
from purepen._torch.critics import TorchCritic, refusals_explained
from purepen._torch.forward.choice import as_a_pass
from purepen._torch.functions.checks import RefusedByVmap
from purepen._torch.parameters import Parameters
from purepen._torch.split import chunks
from purepen._torch.state.stand_ins import StandIns

Gradients = list[Tensor | None]
"""A gradient or None for each of `Parameters.tensors`."""


def in_chunks(of_chunk: Callable[[Problem], Gradients], problem: Problem) -> Gradients:
    """The gradients of all chunks, filled in place: joining them would hold the result twice."""
    if problem.chunk_size is None:
        return of_chunk(problem)
    totals: Gradients = []
    for number, chunk in enumerate(chunks.split(problem, problem.chunk_size)):
        parts, start = of_chunk(chunk), number * problem.chunk_size
        totals = totals or xp.tree_map(
            lambda part: part.new_empty((problem.samples[0], *part.shape[1:])), parts
        )
        for total, part in zip(totals, parts, strict=True):
            if total is not None and part is not None:
                total[start : start + len(part)] = part
    return totals


def by_definition(attempt: Attempt, problem: Problem) -> Gradients | None:
    """`vmap(grad)`, or None if that cannot take the critic. It has no place to scale float16's passes."""
    parameters, seen = attempt.parameters, attempt.seen
    tensors, wanted, is_nested = parameters.tensors, parameters.asked_for(), private.in_transform()
    if seen.float16:
        return None
    if not is_nested:
        tensors = [xp.convert("params", tensor.detach(), None) for tensor in tensors]
        problem = problem._replace(batches=xp.tree_map(Tensor.detach, problem.batches))

    def penalty(chosen: list[Tensor], arrays: list[Tensor]) -> Tensor:
        alone = problem._replace(
            batches=with_arrays(xp, problem.batches, iter(arrays)), method="batch", chunk_size=None
        )
        bound = attempt.bound(StandIns.of(parameters, spread(chosen, wanted, tensors)), attempt.route)
        bound.stand_ins.swap_in(attempt.snapshot)
        critics = [TorchCritic(bound, evaluation, "batch") for evaluation in alone.evaluations]
        objective = alone.objective.with_functions(functools.partial(as_a_pass, bound, guards_scores=True))
        value = objective.reduce(xp, measure(xp, critics, alone), alone.scalars)[0].sum()
        behind = () if is_nested else graph.nodes_behind([torch.func.debug_unwrap(value)])
        if not set(graph.leaves_among(behind)).isdisjoint(parameters.tensors):
            raise RefusedByVmap(
                "A parameter took part behind its back: through an older graph, or TorchScript."
            )
        return value

    samples = arrays_in(xp, by_sample(xp, problem.batches, problem.samples[0]))
    gives_up = contextlib.nullcontext() if is_nested else contextlib.suppress(RefusedByVmap)
    with (
        gives_up,
        torch.enable_grad(),
        refusals_explained(),
        warnings.catch_warnings(),
        attempt.block(Passes.TRIAL) as attempt,
    ):
        # vmap loops over some ops in torch's own double backward formulas, which no caller can help.
        warnings.filterwarnings("ignore", "There is a performance drop")
        found = definition.per_sample_grads(penalty, list(itertools.compress(tensors, wanted)), samples)
        return spread(found if is_nested else [g.detach() for g in found], wanted, [None] * len(wanted))
    return None


def one_at_a_time(
    of_problem: Callable[[Problem], Gradients], parameters: Parameters, problem: Problem
) -> Gradients:
    alone = problem._replace(objective=dataclasses.replace(problem.objective, reduction="mean"))
    return stacked([of_problem(sample) for sample in chunks.split(alone, 1)], parameters)


def stacked(rows: Sequence[Gradients], parameters: Parameters) -> Gradients:
    def stack(tensor: Tensor, parts: Sequence[Tensor | None]) -> Tensor:
        return torch.stack([torch.zeros_like(tensor) if part is None else part for part in parts])

    columns = zip(parameters.tensors, parameters.asked_for(), *rows, strict=True)
    return [
        stack(tensor, parts) if wanted or any(part is not None for part in parts) else None
        for tensor, wanted, *parts in columns
    ]


def spread(chosen: Sequence[Tensor], wanted: Sequence[bool], others: Sequence[Tensor | None]) -> Tree:
    """`chosen` where one is `wanted`, and `others` in the gaps."""
    remaining = iter(chosen)
    return [next(remaining) if is_wanted else other for is_wanted, other in zip(wanted, others, strict=True)]
