"""The JAX oracle inside a `torch.func` transform, to which it is one opaque operation."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from purepen._errors import UnsupportedCritic
from purepen._pieces import Outcome
from purepen._torch import arrays as xp
from purepen._torch import private
from purepen._torch.attach import final

if TYPE_CHECKING:
    from purepen._torch.run import Run


def evaluate(run: "Run", tensors: Sequence[Tensor]) -> tuple[Outcome, dict[str, Tensor]]:
    job = run.job
    if private.in_forward_mode() or (job.plan.reduction == "none" and "Grad" in private.transforms()):
        raise UnsupportedCritic(
            'backend="jax" gives a torch critic\'s gradient in reverse mode, and inside torch.func.grad only '
            'for reduction="mean". Use backend="torch" here.'
        )
    inputs, layout = private.pytree.tree_flatten((list(tensors), job.sites, job.shared))
    results: list[Any] = []

    def solve(*inputs: Any) -> tuple[Tensor, ...]:
        """On plain tensors: the value, a gradient for each floating-point input, then the rest."""
        plain = [item.detach().requires_grad_() if xp.is_inexact(item) else item for item in inputs]
        parameters = copy.copy(run.parameters)
        parameters.tensors, sites, shared = private.pytree.tree_unflatten(plain, layout)
        request = dataclasses.replace(run.request, detach=False)
        inner = type(run)(request, parameters, job._replace(sites=sites, shared=shared))
        scalar = job.plan.reduction == "mean" and job.plan.goal != "input-gradients"
        call = inner.open([scalar and xp.is_inexact(tensor) for tensor in parameters.tensors], tracks=scalar)
        outcome, pull, buffers = inner.solve(call, scalar)
        found = dict(zip(map(id, call.sources.originals), pull(None, False) if scalar else (), strict=False))
        if any(original.requires_grad for original in call.sources.originals if not _among(original, plain)):
            raise _closed_over()
        floats = [(item, found.get(id(item))) for item in plain if xp.is_inexact(item)]
        gradients = [torch.zeros_like(item) if gradient is None else gradient for item, gradient in floats]
        rest, structure = private.pytree.tree_flatten((outcome.extra, buffers))
        results[:] = rest, structure
        value = sites[0].x[0].new_zeros(()) if outcome.value is None else outcome.value
        return value, *gradients, *(item for item in rest if isinstance(item, Tensor))

    value, *outputs = PurepenOpaque.apply(solve, *inputs)
    remaining = iter(outputs[sum(map(xp.is_inexact, inputs)) :])
    rest = [next(remaining).detach() if isinstance(item, Tensor) else item for item in results[0]]
    extra, buffers = private.pytree.tree_unflatten(rest, results[1])
    return Outcome(value, extra), buffers


def _among(tensor: Tensor, items: Sequence[Any]) -> bool:
    return any(tensor is item for item in items)


def _closed_over() -> UnsupportedCritic:
    return UnsupportedCritic(
        'Inside a torch.func transform, backend="jax" differentiates only what is passed as params, but '
        "critic_fn closes over a trainable tensor. Pass it in params, or detach it."
    )


class PurepenOpaque(torch.autograd.Function):
    @staticmethod
    def forward(solve: Callable[..., tuple[Tensor, ...]], *inputs: Any) -> tuple[Tensor, ...]:
        return solve(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        floats = [item for item in inputs if xp.is_inexact(item)]
        ctx.is_float = [xp.is_inexact(item) for item in inputs]
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*floats, *output[1 : 1 + len(floats)])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        if cotangent.ndim:
            raise UnsupportedCritic('Inside torch.vmap, backend="jax" differentiates only reduction="mean".')
        saved = ctx.saved_tensors
        inputs, gradients = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        scaled = iter(final([gradient * cotangent for gradient in gradients], *inputs))
        return tuple(next(scaled) if is_float else None for is_float in ctx.is_float)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[Any, Any]:
        members = [
            PurepenOpaque.apply(
                *(
                    item if dim is None else item.select(dim, index)
                    for item, dim in zip(inputs, in_dims, strict=True)
                )
            )
            for index in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*members, strict=True))), 0
