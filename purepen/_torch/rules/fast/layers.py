"""Convolutions, with a second derivative made of their first-order kernels.

torch's own double backward takes a slow route for the weights. Linear layers need no such help, and come
here only to share a weight gradient with the adversarial loss (see `purepen._torch.merge`).
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument, Context
from purepen._torch.compat import private
from purepen._torch.rules.common import builtin
from purepen._torch.rules.fast.common import (
    Sizes,
    autocast_operands,
    has_large_input,
    needed,
    per_axis,
    tracked,
)
from purepen._torch.rules.fast.kernels import Convolution, Dense, Kernels
from purepen._torch.rules.rule import Rule


class PurepenLayer(torch.autograd.Function):
    """If its node is given a list as `shares`, the next backward pass adds its share to that."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, kernels: Kernels) -> Tensor:
        # Detached, since autograd forbids in-place ops on a view that a Function returns.
        return kernels.forward(x, weight, bias).detach()

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Argument, ...], output: Tensor) -> None:
        *tensors, ctx.kernels = inputs
        ctx.shares = None
        if (
            isinstance(ctx.kernels, Dense) and not ctx.needs_input_grad[1]
        ):  # torch lets it be overwritten then
            tensors[0] = tensors[0].new_zeros(()).expand(tensors[0].shape)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Context, g: Tensor | None) -> tuple[Tensor | None, ...]:
        if g is None:
            return None, None, None, None
        x, weight, bias = ctx.saved_tensors
        kernels, wanted = ctx.kernels, [needed(ctx, index) for index in range(3)]
        if not (wanted[0] and torch.is_grad_enabled()):
            return *kernels.gradients(g, x, weight, wanted), None
        if ctx.shares is not None:
            by_x, share = private.apply(PurepenInputGradient, g, weight, bias, x.detach(), kernels, True)
            ctx.shares.append(share)
        elif private.in_transform() or xp.is_small(x):  # a second Function is slow
            by_x = kernels.adjoint(g, x.detach(), weight)
        else:
            by_x, _ = private.apply(PurepenInputGradient, g, weight, None, x.detach(), kernels, False)
        rest = kernels.gradients(g, x, weight, [False, *wanted[1:]])[1:] if any(wanted[1:]) else (None, None)
        return by_x, *rest, None

    @staticmethod
    def vmap(info: object, in_dims: tuple[Argument, ...], *inputs: Argument) -> tuple[Tensor, int]:
        return torch.vmap(inputs[3].forward, in_dims[:3])(*inputs[:3]), 0


class PurepenInputGradient(torch.autograd.Function):
    """A layer's input gradient and, if it `shares`, its share of the loss.

    A share has no value. It takes the loss's derivative by each row's score as its cotangent, and turns that
    into the loss's gradient of `weight` and `bias`.
    """

    @staticmethod
    def forward(
        ctx: Context,
        g: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        x: Tensor,
        kernels: Kernels,
        shares: bool,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.kernels = kernels
        ctx.save_for_backward(g, weight, x if shares else None)
        ctx.set_materialize_grads(False)
        return kernels.input_gradient(g, x, weight), g.new_empty(g.shape[0]) if shares else None

    @staticmethod
    def backward(ctx: Context, tangent: Tensor | None, by_row: Tensor | None) -> tuple[Tensor | None, ...]:
        g, weight, x = ctx.saved_tensors
        kernels, by_weight, by_bias = ctx.kernels, None, None
        if needed(ctx, 1):
            against = tangent
            if by_row is not None:
                factors = by_row.view(-1, *[1] * (x.ndim - 1))
                against = x * factors if tangent is None else torch.addcmul(tangent, x, factors)
            by_weight = None if against is None else kernels.weight_gradient(g, against, weight)
            del against
        if by_row is not None and needed(ctx, 2):
            by_bias = by_row @ kernels.bias_gradients(g)
        by_g = kernels.forward(tangent, weight, None) if tangent is not None and needed(ctx, 0) else None
        return by_g, by_weight, by_bias, None, None, None


def conv(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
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
    return private.apply(PurepenLayer, *autocast_operands(input, weight, bias), kernels)


def conv_transpose(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    if not tracked(input) or not input.ndim == weight.ndim == axes + 2:
        return NotImplemented
    stride, padding, dilation, extra = (
        per_axis(size, axes) for size in (stride, padding, dilation, output_padding)
    )
    return private.apply(
        PurepenLayer,
        *autocast_operands(input, weight, bias),
        Convolution(stride, padding, dilation, True, extra, groups),
    )


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """One matrix product. Under `vmap`, torch may give every token its own copy of the weight."""
    if input.ndim < 3 or weight.ndim != 2 or not private.in_transform() or not input.numel():
        return NotImplemented
    return F.linear(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1])


def shared_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    plain = weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1])
    if not tracked(input) or input.ndim < 2 or not plain or private.in_transform():
        return linear(input, weight, bias)
    return private.apply(PurepenLayer, *autocast_operands(input, weight, bias), Dense())


@builtin
def shared_product(input: Tensor, other: Tensor) -> Tensor:
    is_layer = isinstance(other, Tensor) and other.ndim == 2 and other.layout is torch.strided
    return shared_linear(input, other.T) if is_layer and not private.in_transform() else NotImplemented


@builtin
def shared_mm(input: Tensor, mat2: Tensor) -> Tensor:
    return shared_product(input, mat2) if input.ndim == 2 else NotImplemented


@builtin
def shared_addmm(input: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor:
    is_layer = mat1.ndim == mat2.ndim == 2 and mat2.layout is torch.strided
    if not is_layer or input.shape not in (mat2.shape[1:], (1, mat2.shape[1])) or private.in_transform():
        return NotImplemented
    return shared_linear(mat1, mat2.T, input.flatten())


def _is_much_work(input: Tensor, weight: Tensor, *args: object, **kwargs: object) -> bool:
    """By its input, its multiplications, or its groups, over which torch's double backward loops."""
    if has_large_input(input) or private.in_transform() or private.is_tracing():
        return True
    if input.ndim != weight.ndim or input.ndim < 3:
        return False
    channels = input.shape[1]
    return channels > 2 * weight.shape[1] or input.numel() * weight.numel() >= 64 * xp.SMALL * channels


def _only_if_merging(*args: object, **kwargs: object) -> bool:
    return False


def _convolutions(replacement: Function, *ops: Function) -> list[Rule]:
    return [
        Rule([op], functools.partial(replacement, axes), "speed", 2, _is_much_work, ["convolution_backward"])
        for axes, op in enumerate(ops, start=1)
    ]


RULES = [
    *_convolutions(conv, F.conv1d, F.conv2d, F.conv3d),
    *_convolutions(conv_transpose, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    Rule([F.linear], linear, "vmap", order=1),
    Rule([F.linear], shared_linear, "speed", pays=lambda *args, **kwargs: private.in_transform()),
    Rule([torch.matmul, Tensor.matmul, Tensor.__matmul__], shared_product, "speed", pays=_only_if_merging),
    Rule([torch.mm, Tensor.mm], shared_mm, "speed", pays=_only_if_merging),
    Rule([torch.addmm, Tensor.addmm], shared_addmm, "speed", pays=_only_if_merging),
]
