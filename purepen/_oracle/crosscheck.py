"""Run one request on both backends in float64, and compare."""

import dataclasses
import math

import numpy as np
import torch
from torch import Tensor

from purepen._errors import UnsupportedCritic
from purepen._oracle import suspects
from purepen._oracle.float64 import everything_float64
from purepen._report import Report, Row
from purepen._request import Request
from purepen._torch import arrays as xp
from purepen._torch import rng
from purepen._torch.run import Run

Results = dict[str, Tensor]


def crosscheck(request: Request) -> Report:
    key = 0 if request.key is None else xp.key_as_int(request.key)
    return Run.perform(dataclasses.replace(request, key=key, compile=False), _compare)


def _compare(run: Run) -> Report:
    sites, shared = xp.tree_map(_doubled, (run.job.sites, run.job.shared))
    run = Run(run.request, run.parameters, run.job._replace(sites=sites, shared=shared), torch.float64)
    with everything_float64(sites[0].x[0].device), torch.enable_grad():
        try:
            ours = _results(run, backend="torch")
        except UnsupportedCritic as error:
            return Report((), (str(error),))
        rows = _rows(run, ours, _results(run, backend="jax"))
        if all(row.ok for row in rows):
            return Report(rows)
        if any(math.isnan(row.torch) or math.isnan(row.jax) for row in rows):
            return Report(rows, ("A NaN cannot be compared. Look at the data and the parameters first.",))
        return Report(rows, suspects.notes(lambda: _results(run, backend="torch", method="batch")))


def _doubled(value: object) -> object:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _results(run: Run, **changes: str) -> Results:
    run = dataclasses.replace(run, request=dataclasses.replace(run.request, **changes))  # type: ignore[arg-type]
    wanted = run.parameters.asked_for()
    call = run.open(wanted, tracks=True)
    with rng.forked(call.device):
        outcome, pull, _ = run.solve(call, True)
    value = outcome.value
    # Unequal weights, so that errors in two samples' gradients cannot cancel.
    gradients = pull(torch.linspace(1, 2, len(value), device=value.device) if value.ndim else None, False)
    with rng.forked(call.device):
        results = {"value": value, "input gradients": _input_gradients(run)}

    found = zip(
        run.parameters.names(), wanted, run.by_tensor(call, gradients), call.sandbox.tensors, strict=True
    )
    results |= {
        name: torch.zeros_like(like) if gradient is None else gradient
        for name, want, gradient, like in found
        if want
    }
    sources = zip(call.sources.originals, gradients, strict=False)
    others = [
        gradient for original, gradient in sources if not any(original is t for t in run.parameters.tensors)
    ]
    return results | {
        f"other tensor {n}": gradient for n, gradient in enumerate(others) if gradient is not None
    }


def _input_gradients(run: Run) -> Tensor:
    """At the kind's own points: shaped like the data if that is one array, else flattened."""
    job, found = run.job, []
    assert job.plan.kind is not None
    plan = job.plan._replace(
        goal="input-gradients", kind=dataclasses.replace(job.plan.kind, term="two-sided")
    )
    for visit, caller, site in zip(plan.visits, job.callers, job.sites, strict=True):
        one = dataclasses.replace(
            run, job=job._replace(plan=plan._replace(visits=(visit,)), callers=[caller], sites=[site])
        )
        found += one.solve(one.open([False] * len(run.parameters.tensors), tracks=False), False).outcome.extra
    return found[0] if len(found) == 1 else torch.cat([gradient.flatten() for gradient in found])


def _rows(run: Run, ours: Results, theirs: Results) -> tuple[Row, ...]:
    """A quantity that is zero but for rounding is measured against the size of what cancelled in it."""
    names = list(ours | theirs)
    largest = max(
        (float(theirs[name].abs().max()) for name in names[2:] if name in theirs and theirs[name].numel()),
        default=0,
    )
    cancelled = (
        1e-7 * run.request.kind.target * abs(xp.as_tensor(run.job.shared.weight, torch.device("cpu")).item())
    )
    floors = [cancelled, 0] + [max(cancelled, 1e-6 * largest)] * len(names)
    return tuple(
        _row(name, ours.get(name), theirs.get(name), floor)
        for name, floor in zip(names, floors, strict=False)
    )


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _row(name: str, ours: Tensor | None, theirs: Tensor | None, floor: float) -> Row:
    a, b = np.broadcast_arrays(
        *(0.0 if side is None else _real(side).numpy(force=True) for side in (ours, theirs))
    )
    if not a.size:
        return Row(name, 0.0, (), 0.0, 0.0)
    with np.errstate(invalid="ignore"):
        difference = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    index = np.unravel_index(difference.argmax(), a.shape)
    worst = float(difference[index])
    error = worst / max(np.abs(a).max(), np.abs(b).max(), floor) if 0 < worst < math.inf else worst
    return Row(name, float(error), tuple(map(int, index)), float(a[index]), float(b[index]))
