"""A norm layer as two autograd Functions: the layer, and its input gradient with a closed-form derivative.

In half precision they keep what torch's kernels would, and the closed forms work in float32.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from purepen._torch.arrays import Context
from purepen._torch.rules.fast.common import backward_of_gradient, needed


class Saved(NamedTuple):
    """What torch's first-order kernels take of the forward pass. `r` is one over the standard deviation."""

    x: Tensor
    weight: Tensor
    mean: Tensor
    r: Tensor


class Norm(Protocol):
    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The result, the mean and `r`."""

    def spelled_out(self, x: Tensor, weight: Tensor) -> Tensor:
        """The result without its bias, by ops that have any number of derivatives."""

    def gradients(self, g: Tensor, saved: Saved, wanted: list[bool]) -> Sequence[Tensor]:
        """Of input, weight and bias. One that is not wanted may be anything."""

    def bias_gradient(self, g: Tensor) -> Tensor: ...

    def input_gradient(self, g: Tensor, saved: Saved) -> tuple[Tensor, Sequence[Tensor]]:
        """Beside it, what `second` needs."""

    def second(self, v: Tensor, g: Tensor, saved: Saved, kept: Sequence[Tensor]) -> Sequence[Tensor]:
        """From the input gradient's cotangent, those of `g`, the input and the weight."""


class PurepenNorm(torch.autograd.Function):
    """Each layer has a subclass, which only gives its node a name for `purepen check` to report."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
        y, mean, r = norm.forward(x, weight, bias)
        ctx.norm = norm
        ctx.save_for_backward(x, weight, mean, r)
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Context, g: Tensor | None) -> tuple[Tensor | None, ...]:
        if g is None:
            return (None,) * 4
        norm, saved, wanted = ctx.norm, Saved(*ctx.saved_tensors), [needed(ctx, index) for index in range(3)]
        if not torch.is_grad_enabled():
            pairs = zip(norm.gradients(g, saved, wanted), wanted, strict=True)
            return *(gradient if is_wanted else None for gradient, is_wanted in pairs), None
        by_bias = norm.bias_gradient(g) if wanted[2] else None
        if wanted[1]:  # the weight depends on the critic's input
            return *torch.func.vjp(norm.spelled_out, saved.x, saved.weight)[1](g), by_bias, None
        return PurepenNormGradient.apply(g, *saved, norm), None, by_bias, None


class PurepenNormGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, r: Tensor, norm: Norm
    ) -> Tensor:
        gradient, kept = norm.input_gradient(g, Saved(x, weight, mean, r))
        ctx.norm = norm
        ctx.save_for_backward(g, x, weight, mean, r, *kept)
        ctx.set_materialize_grads(False)
        return gradient

    @staticmethod
    def backward(ctx: Context, v: Tensor | None) -> tuple[Tensor | None, ...]:
        if v is None:
            return (None,) * 6
        g, x, weight, mean, r, *kept = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *backward_of_gradient(ctx.norm.spelled_out, g, [x, weight], v), None, None, None
        return *ctx.norm.second(v, g, Saved(x, weight, mean, r), kept), None, None, None
