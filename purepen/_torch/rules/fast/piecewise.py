"""Piecewise-linear activations, as linear maps with a constant mask.

Their second derivative is zero. torch builds that zero and sends it back through the whole forward graph;
with the mask detached there is nothing to send it to.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.arrays import Context
from purepen._torch.compat import private
from purepen._torch.rules.common import transformed
from purepen._torch.rules.fast.common import has_large_input, tracked
from purepen._torch.rules.layout import overwritten
from purepen._torch.rules.rule import Rule

aten = torch.ops.aten


def _masked(x: Tensor, sign: Tensor, slope: float) -> Tensor:
    """`x` where `sign` is positive, else `slope * x`: the activation's backward kernel, in one pass."""
    if slope == 0:
        return aten.threshold_backward.default(x, sign, 0)
    return aten.leaky_relu_backward.default(x, sign, slope, False)


def _passes(x: Tensor, slope: float) -> Tensor:
    """NaN must pass a ReLU."""
    return x.gt(0) if slope else x.le(0).logical_not()


class PurepenRectifier(torch.autograd.Function):
    """Its mask is its output where torch's op keeps that, and else its own, so in-place ops stay as safe."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, slope: float, inplace: bool) -> Tensor:
        # As bytes, which are widened several times faster than bools.
        mask = None if slope == 0 or (inplace and slope > 0) else _passes(x, slope).view(torch.uint8)
        y = F.relu(x, inplace) if slope == 0 else F.leaky_relu(x, slope, inplace)
        if inplace:
            ctx.mark_dirty(x)
        ctx.slope = slope
        ctx.save_for_backward(y.detach() if mask is None else mask)  # a view would hold this node in a cycle
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Context, g: Tensor | None) -> tuple[Tensor | None, None, None]:
        if g is None:
            return None, None, None
        (mask,) = ctx.saved_tensors
        if mask.dtype == torch.uint8 and not transformed(g):
            return private.apply(PurepenMasked, g, mask, ctx.slope), None, None
        return _masked(g, mask.detach(), ctx.slope), None, None


class PurepenMasked(PurepenRectifier):
    """`_masked` by bytes, in one new tensor. The kernel would widen them into a second."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, mask: Tensor, slope: float) -> Tensor:  # type: ignore[override]
        ctx.slope, wide = slope, mask.to(x.dtype)
        ctx.save_for_backward(mask)
        ctx.set_materialize_grads(False)
        return aten.leaky_relu_backward.grad_input(x, wide, slope, False, grad_input=wide)


def _rectify(x: Tensor, slope: float, inplace: bool) -> Tensor:
    if xp.is_small(x) or private.is_tracing():
        sign = x.detach() if slope and not inplace else x.detach().clone()
    elif private.in_transform():
        sign = _passes(x, slope).to(torch.uint8)
    else:
        return PurepenRectifier.apply(x, slope, inplace)
    return _result(x, _masked(x, sign, slope), inplace)


def _result(x: Tensor, y: Tensor, inplace: bool) -> Tensor:
    return overwritten(x, y) if inplace else y


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return _rectify(input, 0, inplace) if tracked(input) else NotImplemented


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    # With a slope of zero, torch's op keeps its input rather than its output.
    if not tracked(input) or not isinstance(negative_slope, int | float) or negative_slope == 0:
        return NotImplemented
    return _rectify(input, negative_slope, inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    if not tracked(input) or min_val > max_val:
        return NotImplemented
    clipped = F.hardtanh(input.detach(), min_val, max_val)
    return _result(input, torch.where((input <= min_val) | (input >= max_val), clipped, input), inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0.0, 6.0, inplace)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    if not tracked(input):
        return NotImplemented
    return _result(input, torch.where(input <= threshold, value, input), inplace)


def absolute(input: Tensor, inplace: bool = False) -> Tensor:
    return _result(input, input * input.detach().sign(), inplace) if tracked(input) else NotImplemented


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    channels = input.shape[1] if input.ndim > 1 else 1
    if not tracked(input) or weight.dtype != input.dtype or weight.shape not in ((1,), (channels,)):
        return NotImplemented
    slopes = weight.reshape((-1,) + (1,) * (input.ndim - 2) if input.ndim else ())
    return torch.where(input > 0, input, input * slopes)


def _in_place(rule: Function) -> Function:
    return functools.partial(rule, inplace=True)


def _rectifier(ops: list[Function], replacement: Function) -> Rule:
    kernels = ["threshold_backward", "leaky_relu_backward"]
    return Rule(ops, replacement, "speed", pays=has_large_input, kernels=kernels, prunes=True)


RULES = [
    _rectifier([F.relu, torch.relu, Tensor.relu], relu),
    _rectifier([torch.relu_, Tensor.relu_], _in_place(relu)),
    _rectifier([F.leaky_relu], leaky_relu),
    _rectifier([F.leaky_relu_], _in_place(leaky_relu)),
    Rule([F.hardtanh], hardtanh, "speed"),
    Rule([F.hardtanh_], _in_place(hardtanh), "speed"),
    Rule([F.relu6], relu6, "speed"),
    Rule([F.threshold, torch.threshold], threshold, "speed"),
    Rule([torch.threshold_], _in_place(threshold), "speed"),
    Rule([torch.abs, Tensor.abs, Tensor.__abs__], absolute, "speed"),
    Rule([torch.abs_, Tensor.abs_], _in_place(absolute), "speed"),
    Rule([torch.prelu, Tensor.prelu], prelu, "speed"),
]
RULES = [rule._replace(is_flat=True) for rule in RULES]
