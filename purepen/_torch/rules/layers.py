"""Convolutions, with a second derivative made of their first-order kernels.

torch's own double backward takes a slow route for the weights. Linear layers need no such help, and come
here only to share a weight gradient with the adversarial loss (see `purepen._torch.merge`).
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._torch import private
from purepen._torch.rules.common import autocast_operands, needed, per_axis, tracked
from purepen._torch.rules.kernels import Convolution, Dense, Kernels


class LossShare:
    """The loss's derivative by each sample's score, known by the time of the second backward pass."""

    by_score: Tensor


class PurepenLayer(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, kernels: Kernels) -> Tensor:
        # Detached, since autograd forbids in-place ops on a view that a Function returns.
        return kernels.forward(x, weight, bias).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.kernels = inputs
        ctx.share = None
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        if g is None:
            return None, None, None, None
        x, weight, bias = ctx.saved_tensors
        kernels, wanted = ctx.kernels, [needed(ctx, index) for index in range(3)]
        if not (wanted[0] and torch.is_grad_enabled()):
            return *kernels.gradients(g, x, weight, wanted), None
        if private.in_transform():  # where a second Function would be slow to dispatch
            by_x = kernels.adjoint(g, x.detach(), weight)
        else:
            by_x = PurepenInputGradient.apply(
                g, weight, bias if ctx.share else None, x.detach(), kernels, ctx.share
            )
        rest = kernels.gradients(g, x, weight, [False, *wanted[1:]])[1:] if any(wanted[1:]) else (None, None)
        return by_x, *rest, None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        return torch.vmap(inputs[3].forward, in_dims[:3])(*inputs[:3]), 0


class PurepenInputGradient(torch.autograd.Function):
    """A layer's input gradient, which does not depend on `x` or `bias`. They are here for a `LossShare`."""

    @staticmethod
    def forward(
        ctx: Any, g: Tensor, weight: Tensor, bias: Tensor | None, x: Tensor, kernels: Kernels, share: Any
    ) -> Tensor:
        ctx.kernels, ctx.share = kernels, share
        ctx.save_for_backward(g, weight, x if share else None)
        ctx.set_materialize_grads(False)
        return kernels.input_gradient(g, x, weight)

    @staticmethod
    def backward(ctx: Any, tangent: Tensor | None) -> tuple[Tensor | None, ...]:
        if tangent is None:
            return (None,) * 6
        g, weight, x = ctx.saved_tensors
        kernels, by_weight, by_bias = ctx.kernels, None, None
        if needed(ctx, 1):
            against = tangent
            if ctx.share:
                against = torch.addcmul(
                    tangent, x, ctx.share.by_score.to(x.dtype).view(-1, *[1] * (x.ndim - 1))
                )
            by_weight = kernels.weight_gradient(g, against, weight)
            del against
        if needed(ctx, 2):
            by_bias = ctx.share.by_score.to(g.dtype) @ kernels.bias_gradients(g)
        by_g = kernels.forward(tangent, weight, None) if needed(ctx, 0) else None
        return by_g, by_weight, by_bias, None, None, None


def conv(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not tracked(input) or not input.ndim == weight.ndim == axes + 2:
        return NotImplemented
    stride, dilation = per_axis(stride, axes), per_axis(dilation, axes)
    if padding == "same" and max(stride) == 1:
        spans = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        padding = [span // 2 for span in spans]
        if any(span % 2 for span in spans):
            input = F.pad(input, [side for span in reversed(spans) for side in (0, span % 2)])
    elif padding == "valid":
        padding = 0
    elif isinstance(padding, str):
        return NotImplemented
    kernels = Convolution(stride, per_axis(padding, axes), dilation, False, [0] * axes, groups)
    return PurepenLayer.apply(*autocast_operands(input, weight, bias), kernels)


def conv_transpose(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    if not tracked(input) or not input.ndim == weight.ndim == axes + 2:
        return NotImplemented
    stride, padding, dilation, extra = (
        per_axis(size, axes) for size in (stride, padding, dilation, output_padding)
    )
    return PurepenLayer.apply(
        *autocast_operands(input, weight, bias), Convolution(stride, padding, dilation, True, extra, groups)
    )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """One matrix product. Under `vmap`, torch may give every token its own copy of the weight."""
    if input.ndim < 3 or weight.ndim != 2 or not private.in_transform() or not input.numel():
        return NotImplemented
    return F.linear(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1])


def shared_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    plain = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    if not tracked(input) or input.ndim < 2 or not plain or private.in_transform():
        return linear(input, weight, bias)
    return PurepenLayer.apply(*autocast_operands(input, weight, bias), Dense())


RULES: dict[Any, Any] = {
    getattr(F, f"{rule.__name__}{axes}d"): functools.partial(rule, axes)
    for rule in (conv, conv_transpose)
    for axes in (1, 2, 3)
}
UNDER_VMAP: dict[Any, Any] = {F.linear: linear}
FOR_MERGING: dict[Any, Any] = {F.linear: shared_linear}
