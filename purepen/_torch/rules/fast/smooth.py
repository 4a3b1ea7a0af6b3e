"""Smooth activations and softmax, with second derivatives in closed form and few passes over memory."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._torch import arrays as xp
from purepen._torch.arrays import Context
from purepen._torch.compat.features import find
from purepen._torch.rules.fast.common import (
    as_autocast_has_it,
    backward_of_gradient,
    fusable,
    has_large_input,
    needed,
)
from purepen._torch.rules.layout import overwritten
from purepen._torch.rules.rule import Rule

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Smooth:
    """A function with a symmetric Jacobian, from what it keeps: its input, or else its output.

    Attributes:
        gradient: `(g, kept)` to the input gradient, which is also the Jacobian applied to a tangent.
        curvature: `(v, g, kept)` to the derivative of `sum(v * gradient(g, kept))` by `kept`. It is given
            `kept` in float32 at least.
    """

    op: Callable[[Tensor], Tensor]
    gradient: Callable[[Tensor, Tensor], Tensor]
    curvature: Callable[[Tensor, Tensor, Tensor], Tensor]
    keeps_output: bool = False


class PurepenSmooth(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, smooth: Smooth) -> Tensor:
        y = smooth.op(x)
        ctx.smooth = smooth
        ctx.save_for_backward(y if smooth.keeps_output else x)
        ctx.set_materialize_grads(False)
        return y

    @staticmethod
    def backward(ctx: Context, g: Tensor | None) -> tuple[Tensor | None, None]:
        if g is None:
            return None, None
        if torch.is_grad_enabled():
            return PurepenSmoothGradient.apply(g, *ctx.saved_tensors, ctx.smooth), None
        return ctx.smooth.gradient(g, *ctx.saved_tensors), None


class PurepenSmoothGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, g: Tensor, kept: Tensor, smooth: Smooth) -> Tensor:
        ctx.smooth = smooth
        ctx.save_for_backward(g, kept)
        ctx.set_materialize_grads(False)
        return smooth.gradient(g, kept)

    @staticmethod
    def backward(ctx: Context, v: Tensor | None) -> tuple[Tensor | None, ...]:
        if v is None:
            return None, None, None
        (g, kept), smooth = ctx.saved_tensors, ctx.smooth
        if torch.is_grad_enabled():
            if smooth.keeps_output:
                return *torch.func.vjp(smooth.gradient, g, kept)[1](v), None
            return *backward_of_gradient(smooth.op, g, [kept], v), None
        by_kept = smooth.curvature(v, g, xp.widen(kept)).to(kept.dtype) if needed(ctx, 1) else None
        return smooth.gradient(v, kept) if needed(ctx, 0) else None, by_kept, None


def _silu_curvature(v: Tensor, g: Tensor, x: Tensor) -> Tensor:
    """silu'' = s (1 - s) (2 + x (1 - 2 s)), with s = sigmoid(x)."""
    s = torch.sigmoid(x)
    factor = torch.addcmul(x, x, s, value=-2).add_(2).mul_(v).mul_(g)
    return aten.sigmoid_backward.grad_input(factor, s, grad_input=factor)


def _gelu_curvature(v: Tensor, g: Tensor, x: Tensor) -> Tensor:
    """gelu'' = (2 - x²) times the normal density."""
    squares = x * x
    density = torch.mul(squares, -math.log2(math.e) / 2).exp2_().mul_(v).mul_(g)
    return squares.sub_(2).mul_(density).mul_(-1 / math.sqrt(2 * math.pi))


def _tanh_gelu_curvature(v: Tensor, g: Tensor, x: Tensor) -> Tensor:
    """With u = a x + b x³ and t = tanh(u), gelu'' = (1 - t²) (a + 6 b x² - x t u'²)."""
    a = math.sqrt(2 / math.pi)
    b = 0.044715 * a
    squares = x * x
    t = (squares * b).add_(a).mul_(x).tanh_()
    last = (squares * (3 * b)).add_(a).square_().mul_(x)
    factor = squares.mul_(6 * b).add_(a).addcmul_(last, t, value=-1).mul_(v).mul_(g)
    return aten.tanh_backward.grad_input(factor, t, grad_input=factor)


_SILU = Smooth(F.silu, lambda g, x: aten.silu_backward.default(g, x), _silu_curvature)
_softmax_backward = find("ops.aten._softmax_backward_data.default")
_GELU = {
    "none": Smooth(F.gelu, lambda g, x: aten.gelu_backward.default(g, x), _gelu_curvature),
    "tanh": Smooth(
        lambda x: F.gelu(x, approximate="tanh"),
        lambda g, x: aten.gelu_backward.default(g, x, approximate="tanh"),
        _tanh_gelu_curvature,
    ),
}


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    if not fusable(input):
        return NotImplemented
    return (
        overwritten(input, PurepenSmooth.apply(input.clone(), _SILU))
        if inplace
        else PurepenSmooth.apply(input, _SILU)
    )


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    if not fusable(input) or approximate not in _GELU:
        return NotImplemented
    return PurepenSmooth.apply(input, _GELU[approximate])


class PurepenSoftplus(torch.autograd.Function):
    """Its slope, a sigmoid `s`, is a second result, so that every derivative is a product with that."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, beta: float, threshold: float) -> tuple[Tensor, Tensor]:
        ctx.beta, s = beta, aten.softplus_backward.default(x.new_ones(()), x, beta, threshold)
        # A slope whose square underflows counts as zero: its products are subnormal, and slow on a CPU.
        ctx.save_for_backward(torch.threshold_(s, math.sqrt(torch.finfo(s.dtype).tiny), 0.0))
        ctx.set_materialize_grads(False)
        return F.softplus(x, beta, threshold), s

    @staticmethod
    def backward(ctx: Context, g: Tensor | None, by_slope: Tensor | None) -> tuple[Tensor | None, ...]:
        (s,) = ctx.saved_tensors
        if by_slope is None:
            return None if g is None else g * s, None, None
        curved = aten.sigmoid_backward.default(by_slope, s).mul_(ctx.beta)
        return curved if g is None else curved.addcmul_(g, s), None, None


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    if not (fusable(input) and isinstance(beta, int | float) and isinstance(threshold, int | float)):
        return NotImplemented
    (input,) = as_autocast_has_it(F.softplus, input)
    if input.dtype not in xp.HALF:
        return PurepenSoftplus.apply(input, beta, threshold)[0]

    # A slope near 1 has too few digits here to be kept in the input's place.
    def gradient(g: Tensor, x: Tensor) -> Tensor:
        return aten.softplus_backward.default(g, x, beta, threshold)

    def curvature(v: Tensor, g: Tensor, x: Tensor) -> Tensor:
        s = gradient(x.new_ones(()), x)
        return s.addcmul_(s, s, value=-1).mul_(v).mul_(g).mul_(beta)

    return PurepenSmooth.apply(input, Smooth(lambda x: F.softplus(x, beta, threshold), gradient, curvature))


def softmax(input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    is_real = dtype is None or dtype.is_floating_point
    if not (_softmax_backward and fusable(input) and isinstance(dim, int) and is_real):
        return NotImplemented
    (input,) = [input.to(dtype)] if dtype else as_autocast_has_it(_try_softmax, input)

    def curvature(v: Tensor, g: Tensor, y: Tensor) -> Tensor:
        scratch = g * y
        g_dot = scratch.sum(dim, keepdim=True)
        v_dot = torch.mul(v, y, out=scratch).sum(dim, keepdim=True)
        return torch.sub(g, g_dot, out=scratch).mul_(v).addcmul_(g, v_dot, value=-1)

    def gradient(g: Tensor, y: Tensor) -> Tensor:
        return _softmax_backward(g, y, dim, y.dtype)

    return PurepenSmooth.apply(
        input, Smooth(lambda x: x.softmax(dim, x.dtype), gradient, curvature, keeps_output=True)
    )


def _try_softmax(x: Tensor) -> Tensor:
    return x.softmax(0)


def _functional_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> Tensor:
    return softmax(input, dim, dtype)


RULES = [
    Rule([F.silu], silu, "speed", kernels=["silu_backward", "sigmoid_backward"]),
    Rule([F.gelu], gelu, "speed", kernels=["gelu_backward", "tanh_backward"]),
    Rule(
        [F.softplus],
        softplus,
        "speed",
        pays=has_large_input,
        kernels=["softplus_backward", "sigmoid_backward"],
    ),
    Rule([F.softmax], _functional_softmax, "speed"),
    Rule(
        [torch.softmax, Tensor.softmax],
        lambda input, dim=None, dtype=None, axis=None: softmax(input, dim, dtype),
        "speed",
    ),
]
