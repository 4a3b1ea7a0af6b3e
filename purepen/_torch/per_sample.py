"""Each sample's own parameter gradient."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from purepen._plan import Job
from purepen._torch import arrays as xp
from purepen._torch import chunks, functional, private
from purepen._torch.critics import RefusedByVmap
from purepen._torch.run import Run

Gradients = list[Tensor | None]


def gradients(run: Run) -> Any:
    parameters, samples = run.parameters, run.job.plan.visits[0].samples
    sandbox = run.bind(parameters.tensors)
    run.refuse_interaction(sandbox, "per_sample_grads")
    # vmap(grad) has no place to scale the backward passes. The probe does not run a lone sample.
    at_once = not sandbox.watch.saw_float16 and samples > 1
    if run.chunk is None:
        return parameters.gradient_tree(_of_chunk(run, at_once), (samples,))
    # Filled in place: joining the chunks would hold the result twice.
    totals: Any = None
    for start, chunk in zip(range(0, samples, run.chunk), _split(run, run.chunk), strict=True):
        parts = _of_chunk(chunk, at_once)
        if totals is None:
            totals = xp.tree_map(lambda part: part.new_empty((samples, *part.shape[1:])), parts)
        for total, part in zip(totals, parts, strict=True):
            if part is not None:
                total[start : start + len(part)] = part
    return parameters.gradient_tree(totals, (samples,))


def _of_chunk(run: Run, at_once: bool) -> Gradients:
    """By `vmap(grad)`, or one sample at a time if not `at_once` or if `vmap` refuses the critic."""
    tensors, wanted = run.parameters.tensors, run.parameters.asked_for()
    if not any(wanted):
        return [None] * len(tensors)
    inside = private.in_transform()
    with contextlib.nullcontext() if inside else contextlib.suppress(RefusedByVmap):
        if run.request.backend == "torch" and at_once:
            with torch.set_grad_enabled(inside):
                return functional.per_sample_gradients(run.bind, tensors, wanted, run.job)
        if run.request.backend == "jax" and not inside and not callable(run.job.plan.loss):
            return _by_oracle(run, wanted)
    return _stacked([alone.gradients()[1] for alone in _split(run, 1, reduction="mean")], tensors, wanted)


def _by_oracle(run: Run, wanted: Sequence[bool]) -> Gradients:
    """Pull one sample at a time from a vmapped recording, whose dropout masks are the torch backend's."""
    run = dataclasses.replace(run, request=dataclasses.replace(run.request, method="vmap", chunk_size=None))
    call = run.open(wanted, tracks=False)
    outcome, pull, _ = run.solve(call, True)
    one_hot = torch.eye(len(outcome.value), dtype=outcome.value.dtype, device=call.device)
    return _stacked([run.by_tensor(call, pull(row, True)) for row in one_hot], run.parameters.tensors, wanted)


def _split(run: Run, size: int, reduction: str = "none") -> list[Run]:
    request = dataclasses.replace(run.request, chunk_size=None)
    runs = []
    for piece in chunks.pieces(run.job, size):
        sites: Any = piece.sites
        samples = sites[0].x[0].shape[0] // run.job.plan.pack
        visits = tuple(visit._replace(samples=samples) for visit in run.job.plan.visits)
        plan = run.job.plan._replace(visits=visits, reduction=reduction)
        runs.append(Run(request, run.parameters, Job(plan, run.job.callers, sites, piece.shared)))
    return runs


def _stacked(rows: list[Gradients], tensors: Sequence[Tensor], wanted: Sequence[bool]) -> Gradients:
    return [
        torch.stack([torch.zeros_like(tensor) if part is None else part for part in parts]) if want else None
        for tensor, want, *parts in zip(tensors, wanted, *rows, strict=True)
    ]
