"""The computation as a plain function of the parameters, for use inside `torch.func` transforms."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from purepen._objective import reduce
from purepen._pieces import Outcome, by_sample, take
from purepen._plan import Job
from purepen._readings import Reading, read
from purepen._torch import arrays as xp
from purepen._torch import private
from purepen._torch.call import critics_for
from purepen._torch.critics import FuncCritic, refusals_explained
from purepen._torch.sandbox import Sandbox

Bind = Callable[[Sequence[Tensor]], Sandbox]


def evaluate(sandbox: Sandbox, job: Job, method: str, size: int | None) -> tuple[Outcome, dict[str, Tensor]]:
    """The outcome and the buffers. The transform keeps what it needs, so chunks save no memory here."""
    plan = job.plan
    most = max(visit.samples for visit in plan.visits)
    parts: list[list[Reading]] = [[] for _ in plan.visits]
    for start in range(0, most, size or most):
        critics, buffers = critics_for(
            plan, job.callers, lambda caller, buffers: FuncCritic(sandbox, caller, method, buffers)
        )
        for found, critic, visit, site in zip(parts, critics, plan.visits, job.sites, strict=True):
            if start < visit.samples:
                chunk = site if size is None else take(xp, site, visit.samples, start, start + size)
                found.append(read(xp, critic, plan, visit, chunk, job.shared))
    readings = [
        found[0] if size is None else xp.tree_map(lambda *rows: torch.cat(rows), *found) for found in parts
    ]
    named = sandbox.named_buffers(buffers) if plan.goal == "critic-loss" else {}
    return Outcome(*reduce(xp, plan, readings, job.shared)), named


def tied(value: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """`value`, such that a later `backward()` gives every one of `tensors` a gradient, if only zeros."""
    if "Grad" in private.transforms() or not torch.is_grad_enabled():
        return value
    trainable = [tensor for tensor in tensors if torch.func.debug_unwrap(tensor).requires_grad]
    return sum((tensor.flatten()[:0].sum().to(value) for tensor in trainable), value)


def gradient_of(
    fn: Callable[..., Tensor], tensors: Sequence[Tensor], wanted: Sequence[bool]
) -> Callable[..., Any]:
    """For `fn(tensors, *rest)`: a function of `rest` that gives the wanted gradients and the value."""

    def of_wanted(chosen: list[Tensor], *rest: Any) -> Tensor:
        return fn(spread(chosen, wanted, tensors), *rest)

    chosen = [tensor for tensor, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]
    return lambda *rest: torch.func.grad_and_value(of_wanted)(chosen, *rest)


def spread(chosen: Sequence[Tensor], wanted: Sequence[bool], others: Sequence[Any]) -> list[Any]:
    remaining = iter(chosen)
    return [next(remaining) if is_wanted else other for is_wanted, other in zip(wanted, others, strict=True)]


def per_sample_gradients(
    bind: Bind, tensors: Sequence[Tensor], wanted: Sequence[bool], job: Job
) -> list[Any]:
    """`vmap(grad)` of one sample's value, over the job's samples."""
    sites, samples = job.sites, job.plan.visits[0].samples
    arrays: list[Tensor] = []
    xp.tree_map(lambda array: arrays.append(by_sample(array, samples)), sites)

    def value(tensors: Sequence[Tensor], arrays: list[Tensor]) -> Tensor:
        remaining = iter(arrays)
        alone = xp.tree_map(lambda _: next(remaining), sites)
        plan = job.plan._replace(
            reduction="mean", visits=tuple(v._replace(samples=1) for v in job.plan.visits)
        )
        return evaluate(bind(tensors), job._replace(plan=plan, sites=alone), "batch", None)[0].value

    with refusals_explained(), warnings.catch_warnings():
        # vmap loops over some ops in torch's own double backward formulas, which no caller can help.
        warnings.filterwarnings("ignore", "There is a performance drop")
        gradients, _ = torch.vmap(gradient_of(value, tensors, wanted), randomness="different")(arrays)
    return spread(gradients, wanted, [None] * len(wanted))
