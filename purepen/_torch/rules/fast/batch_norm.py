"""Batch normalisation in training mode, with its second derivative in closed form.

`layer_norm`'s formulas hold, with the means over all of a channel's numbers. The weight is constant there, so
torch's first-order kernel gives two of the three sums for free.
"""

import functools

import torch
from torch import Tensor

from purepen._torch.arrays import Argument, Context
from purepen._torch.rules.fast.common import backward_of_gradient, needed
from purepen._torch.rules.rewrites.normalisation import standardised

aten = torch.ops.aten


def spelled_out(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return standardised(x, [0, *range(2, x.ndim)], eps)[0] * _by_channel(weight, x)


def _by_channel(numbers: Tensor, x: Tensor) -> Tensor:
    return numbers.view(-1, *[1] * (x.ndim - 2))


def _backward(g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, r: Tensor, eps: float) -> Argument:
    """The input gradient, and each channel's sums of `g * z` and of `g`."""
    return aten.native_batch_norm_backward.default(g, x, weight, None, None, mean, r, True, eps, [True] * 3)


class PurepenBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None, running: Argument) -> Tensor:
        """`running` holds the running mean and variance, the momentum and epsilon."""
        running_mean, running_var, momentum, ctx.eps = running
        y, mean, r = torch.native_batch_norm(
            x, weight, bias, running_mean, running_var, True, momentum, ctx.eps
        )
        ctx.save_for_backward(x, weight, mean, r)
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Context, g: Tensor | None) -> tuple[Tensor | None, ...]:
        if g is None:
            return (None,) * 4
        x, weight, mean, r = ctx.saved_tensors
        if not torch.is_grad_enabled():
            by_x, by_weight, by_bias = _backward(g, x, weight, mean, r, ctx.eps)
            return by_x, by_weight, by_bias if ctx.needs_input_grad[2] else None, None
        by_bias = g.sum([0, *range(2, g.ndim)]) if needed(ctx, 2) else None
        if needed(ctx, 1):  # the weight depends on the critic's input
            return (
                *torch.func.vjp(functools.partial(spelled_out, eps=ctx.eps), x, weight)[1](g),
                by_bias,
                None,
            )
        return PurepenBatchNormGradient.apply(g, x, weight, mean, r, ctx.eps), None, by_bias, None


class PurepenBatchNormGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, r: Tensor, eps: float
    ) -> Tensor:
        gradient, gz, _ = _backward(g, x, weight, mean, r, eps)
        ctx.eps = eps
        ctx.save_for_backward(g, x, weight, mean, r, gradient, gz)
        ctx.set_materialize_grads(False)
        return gradient

    @staticmethod
    def backward(ctx: Context, v: Tensor | None) -> tuple[Tensor | None, ...]:
        if v is None:
            return (None,) * 6
        g, x, weight, mean, r, gradient, gz = ctx.saved_tensors
        if torch.is_grad_enabled():
            reference = functools.partial(spelled_out, eps=ctx.eps)
            return *backward_of_gradient(reference, g, [x, weight], v), None, None, None
        p, vz, _ = _backward(v, x, torch.ones_like(weight), mean, r, ctx.eps)
        scratch = g * p
        gp = scratch.sum([0, *range(2, x.ndim)])
        factors = torch.stack([weight * gp * r, vz, weight * gz]).mul_(r * (-len(r) / x.numel()))
        of_x, of_gradient, of_p = factors.view(3, -1, *[1] * (x.ndim - 2))
        by_x = torch.sub(x, _by_channel(mean, x), out=scratch).mul_(of_x)
        by_x.addcmul_(gradient, of_gradient).addcmul_(p, of_p)
        return p.mul_(_by_channel(weight, x)), by_x, gp, None, None, None
