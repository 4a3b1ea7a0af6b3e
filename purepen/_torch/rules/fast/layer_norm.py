"""Layer normalisation of the rows of a matrix, with its second derivative in closed form.

In `group_norm`'s notation, with `p = r * (v - <v> - z <vz>)`, its formulas become

    cotangent of g  = weight * p
    cotangent of x  = -r * (z <up> + <vz> * input gradient + <uz> p)

The weight runs along a row here, so the means that contain `u` are matrix-vector products.
"""

import functools

import torch
from torch import Tensor

from purepen._torch.arrays import Context
from purepen._torch.rules.fast.common import backward_of_gradient, needed
from purepen._torch.rules.rewrites.normalisation import standardised

aten = torch.ops.aten


def spelled_out(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return standardised(x, [1], eps)[0] * weight


def _backward(
    g: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, r: Tensor, wanted: list[bool]
) -> Tensor:
    """The kernel reads only the bias's shape, so the weight stands in for it."""
    return aten.native_layer_norm_backward.default(g, x, x.shape[1:], mean, r, weight, weight, wanted)


class PurepenLayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        y, mean, r = torch.native_layer_norm(x, x.shape[1:], weight, bias, eps)
        ctx.eps = eps
        ctx.save_for_backward(x, weight, mean, r)
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Context, g: Tensor | None) -> tuple[Tensor | None, ...]:
        if g is None:
            return (None,) * 4
        x, weight, mean, r = ctx.saved_tensors
        wanted = [needed(ctx, index) for index in range(3)]
        if not torch.is_grad_enabled():
            return *_backward(g, x, weight, mean, r, wanted), None
        by_bias = g.sum(0) if wanted[2] else None
        if wanted[1]:  # the weight depends on the critic's input
            return (
                *torch.func.vjp(functools.partial(spelled_out, eps=ctx.eps), x, weight)[1](g),
                by_bias,
                None,
            )
        return PurepenLayerNormGradient.apply(g, x, weight, mean, r, ctx.eps), None, by_bias, None


class PurepenLayerNormGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, r: Tensor, eps: float
    ) -> Tensor:
        gradient = _backward(g, x, weight, mean, r, [True, False, False])[0]
        ctx.eps = eps
        ctx.save_for_backward(g, x, weight, mean, r, gradient)
        ctx.set_materialize_grads(False)
        return gradient

    @staticmethod
    def backward(ctx: Context, v: Tensor | None) -> tuple[Tensor | None, ...]:
        if v is None:
            return (None,) * 6
        g, x, weight, mean, r, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():
            return (
                *backward_of_gradient(functools.partial(spelled_out, eps=ctx.eps), g, [x, weight], v),
                None,
                None,
                None,
            )
        p = _backward(v, x, None, mean, r, [True, False, False])[0]
        z, column, factor = (x - mean).mul_(r), weight[:, None], r / -x.shape[1]
        scratch = g * p
        by_weight, up = scratch.sum(0), scratch @ column
        uz = torch.mul(g, z, out=scratch) @ column
        vz = torch.mul(v, z, out=scratch).sum(1, keepdim=True)
        by_x = z.mul_(up * factor).addcmul_(gradient, vz * factor).addcmul_(p, uz * factor)
        return p.mul_(weight), by_x, by_weight, None, None, None
