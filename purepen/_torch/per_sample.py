"""Each sample's own parameter gradient."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from purepen._core.evaluate import chunks
from purepen._core.problem import Problem
from purepen._torch import arrays as xp
from purepen._torch.compat import private
from purepen._torch.derivatives import RefusedByVmap
from purepen._torch.engines import functional
from purepen._torch.sandbox.leaves import Gradients, Leaves
from purepen._torch.sandbox.mode import Rules
from purepen._torch.sandbox.restart import Need
from purepen._torch.sandbox.sandbox import Sandbox


def in_chunks(of_chunk: Callable[[Problem], Gradients], problem: Problem) -> Gradients:
    """Filled in place: joining the chunks would hold the result twice."""
    if problem.chunk_size is None:
        return of_chunk(problem)
    totals: Gradients = []
    for number, chunk in enumerate(chunks(xp, problem, problem.chunk_size)):
        parts, start = of_chunk(chunk), number * problem.chunk_size
        totals = totals or xp.tree_map(
            lambda part: part.new_empty((problem.samples[0], *part.shape[1:])), parts
        )
        for total, part in zip(totals, parts, strict=True):
            if total is not None and part is not None:
                total[start : start + len(part)] = part
    return totals


def by_definition(sandbox: Sandbox, problem: Problem, rules: Rules) -> Gradients | None:
    """`vmap(grad)`, or None if that cannot take the critic. It has no place to scale float16's passes."""
    tensors, wanted = sandbox.parameters.tensors, sandbox.parameters.asked_for()
    if sandbox.seen.float16:
        return None
    if private.in_transform():
        return functional.per_sample_grads(sandbox.bound(tensors, None, rules), problem, wanted)
    if Need.PARAMETER_COPIES in sandbox.needs:
        return None
    leaves = Leaves(tracks=False)
    leaves.owe_through(functional.select(tensors, wanted))
    batches, scalars = xp.tree_map(leaves.add_input, (problem.batches, problem.scalars))
    sandbox = sandbox.bound([leaves.stand_in(tensor, wanted=False) for tensor in tensors], leaves, rules)
    with contextlib.suppress(RefusedByVmap), torch.enable_grad():
        found = functional.per_sample_grads(
            sandbox, problem._replace(batches=batches, scalars=scalars), wanted
        )
        # Unless a parameter took part behind torch.func's back: through an older graph, or an extension.
        if not leaves.is_shared and not any(g is not None and g.requires_grad for g in found):
            return found
    return None


def one_at_a_time(
    of_problem: Callable[[Problem], Gradients], sandbox: Sandbox, problem: Problem
) -> Gradients:
    alone = problem._replace(objective=dataclasses.replace(problem.objective, reduction="mean"))
    return stacked([of_problem(sample) for sample in chunks(xp, alone, 1)], sandbox)


def stacked(rows: Sequence[Gradients], sandbox: Sandbox) -> Gradients:
    def stack(tensor: Tensor, parts: Sequence[Tensor | None]) -> Tensor:
        return torch.stack([torch.zeros_like(tensor) if part is None else part for part in parts])

    columns = zip(sandbox.parameters.tensors, sandbox.parameters.asked_for(), *rows, strict=True)
    return [stack(tensor, parts) if wanted else None for tensor, wanted, *parts in columns]
