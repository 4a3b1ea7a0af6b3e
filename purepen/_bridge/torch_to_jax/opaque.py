"""The JAX oracle inside a `torch.func` transform, to which it is one opaque operation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.errors import UnsupportedCritic
from purepen._core.problem import Problem
from purepen._core.stats import Outcome
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument, Context
from purepen._torch.attach import FINAL, refusing
from purepen._torch.attempt import Attempt
from purepen._torch.call import TorchCall, by_tensor, outcome_of
from purepen._torch.compat import private
from purepen._torch.state.stand_ins import StandIns


def evaluate(call: TorchCall, attempt: Attempt, problem: Problem, tensors: Sequence[Tensor]) -> Outcome:
    objective = problem.objective
    if private.in_forward_mode() or (objective.reduction == "none" and "Grad" in private.transforms()):
        raise UnsupportedCritic(
            'backend="jax" gives a torch critic\'s gradient in reverse mode, and inside torch.func.grad only '
            'for reduction="mean". Use backend="torch" here.'
        )
    inputs, layout = private.pytree.tree_flatten((list(tensors), problem.batches, problem.scalars))
    scalar = objective.reduction == "mean" and objective.has_gradient
    constants: list[Tree] = []

    def solve(*inputs: Argument) -> tuple[Tensor, ...]:
        """The value, a gradient for each floating-point input, and then the rest, from plain tensors."""
        plain = [item.detach().requires_grad_() if xp.is_inexact(item) else item for item in inputs]
        tensors, batches, scalars = private.pytree.tree_unflatten(plain, layout)
        inner = problem._replace(batches=batches, scalars=scalars)
        stand_ins = StandIns.of(attempt.parameters, tensors)
        bound = call.bind(attempt, inner, stand_ins._replace(asked=None if scalar else set()))
        result = call.solve(bound, inner, differentiates=scalar)
        value, aux, buffers = outcome_of(bound, inner, result)
        result = result._replace(
            leaves=[
                leaf if _among(leaf, plain) else stand_ins.origins.get(leaf, leaf) for leaf in result.leaves
            ]
        )
        if not all(_among(leaf, plain) for leaf in result.leaves):
            raise _closed_over()
        floats = [item for item in plain if xp.is_inexact(item)]
        found = by_tensor(result, None, floats)
        gradients = [
            torch.zeros_like(item) if g is None else g for item, g in zip(floats, found, strict=True)
        ]
        constants[:] = private.pytree.tree_flatten((aux, buffers))
        value = inner.data.new_zeros(()) if value is None else value
        return value, *gradients, *(item for item in constants[0] if isinstance(item, Tensor))

    value, *outputs = PurepenOpaque.apply(solve, *inputs)
    remaining = iter(outputs[sum(map(xp.is_inexact, inputs)) :])
    rest = [next(remaining).detach() if isinstance(item, Tensor) else item for item in constants[0]]
    return Outcome(value, *private.pytree.tree_unflatten(rest, constants[1]))


def _among(tensor: Tensor, items: Sequence[Argument]) -> bool:
    return any(tensor is item for item in items)


def _closed_over() -> UnsupportedCritic:
    return UnsupportedCritic(
        'Inside a torch.func transform, backend="jax" differentiates only what is passed as params, but '
        "critic_fn closes over a trainable tensor. Pass it in params, or detach it."
    )


class PurepenOpaque(torch.autograd.Function):
    @staticmethod
    def forward(solve: Callable[..., tuple[Tensor, ...]], *inputs: Argument) -> tuple[Tensor, ...]:
        return solve(*inputs)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Argument, ...], output: tuple[Tensor, ...]) -> None:
        floats = [item for item in inputs if xp.is_inexact(item)]
        ctx.is_float = [xp.is_inexact(item) for item in inputs]
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*floats, *output[1 : 1 + len(floats)])

    @staticmethod
    def backward(ctx: Context, cotangent: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        if cotangent.ndim:
            raise UnsupportedCritic('Inside torch.vmap, backend="jax" differentiates only reduction="mean".')
        saved = ctx.saved_tensors
        inputs, gradients = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        scaled = iter(refusing(FINAL, [g * cotangent for g in gradients], range(len(gradients)), inputs))
        return tuple(next(scaled) if is_float else None for is_float in ctx.is_float)

    @staticmethod
    def vmap(info: Argument, in_dims: tuple[int | None, ...], *inputs: Argument) -> tuple[Argument, Argument]:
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
