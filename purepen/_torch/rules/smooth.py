"""Smooth activations and softmax, with second derivatives in closed form and few passes over memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._torch import arrays as xp
from purepen._torch.compat.private import Node, saved
from purepen._torch.rules.rule import Gradients, Rule, closed_form, has_large_output, vjp

aten = torch.ops.aten


class Smooth(NamedTuple):
    """A function with a symmetric Jacobian, in terms of what its node keeps: the input, or else the output.

    Attributes:
        gradient: `(g, kept)` to the input gradient, which is also the Jacobian applied to a tangent.
        curvature: `(t, g, kept)` to the derivative of `sum(t * gradient(g, kept))` by `kept`. It is given
            `kept` in float32 at least.
        first: `gradient` in ops that have derivatives, if its kernel has none.
    """

    gradient: Callable[[Tensor, Tensor], Tensor]
    curvature: Callable[[Tensor, Tensor, Tensor], Tensor]
    first: Callable[[Tensor, Tensor], Gradients] | None = None

    def attached(self, results: Gradients, g: Tensor | None, kept: Tensor) -> Gradients:
        return closed_form(results, self._second, self.first or self.gradient, g, kept)

    def _second(self, needs: Sequence[bool], t: Tensor, g: Tensor, kept: Tensor) -> Gradients:
        t = xp.cast(t, kept.dtype)  # a softmax may widen its input
        by_kept = self.curvature(t, g, xp.widen(kept)).to(kept.dtype) if needs[1] else None
        return self.gradient(t, kept) if needs[0] else None, by_kept


def _silu_curvature(t: Tensor, g: Tensor, x: Tensor) -> Tensor:
    """silu'' = s (1 - s) (2 + x (1 - 2 s)), with s = sigmoid(x)."""
    s = torch.sigmoid(x)
    factor = torch.addcmul(x, x, s, value=-2).add_(2).mul_(t).mul_(g)
    return aten.sigmoid_backward.grad_input(factor, s, grad_input=factor)


def _gelu_curvature(t: Tensor, g: Tensor, x: Tensor) -> Tensor:
    """gelu'' = (2 - x²) times the normal density."""
    squares = x * x
    density = torch.mul(squares, -math.log2(math.e) / 2).exp2_().mul_(t).mul_(g)
    return squares.sub_(2).mul_(density).mul_(-1 / math.sqrt(2 * math.pi))


def _tanh_gelu_curvature(t: Tensor, g: Tensor, x: Tensor) -> Tensor:
    """gelu'' = (1 - h²) (a + 6 b x² - x h u'²), with u = a x + b x³ and h = tanh(u)."""
    a = math.sqrt(2 / math.pi)
    b = 0.044715 * a
    squares = x * x
    h = (squares * b).add_(a).mul_(x).tanh_()
    last = (squares * (3 * b)).add_(a).square_().mul_(x)
    factor = squares.mul_(6 * b).add_(a).addcmul_(last, h, value=-1).mul_(t).mul_(g)
    return aten.tanh_backward.grad_input(factor, h, grad_input=factor)


_SILU = Smooth(aten.silu_backward.default, _silu_curvature, lambda g, x: vjp(F.silu, [x], [True], [g]))
_GELU = {
    name: Smooth(functools.partial(aten.gelu_backward.default, approximate=name), curvature)
    for name, curvature in (("none", _gelu_curvature), ("tanh", _tanh_gelu_curvature))
}


def _silu(node: Node, given: Gradients, results: Gradients) -> Gradients:
    return _SILU.attached(results, given[0], node._saved_self)


def _gelu(node: Node, given: Gradients, results: Gradients) -> Gradients:
    return _GELU[node._saved_approximate].attached(results, given[0], node._saved_self)


def _softplus(node: Node, given: Gradients, results: Gradients) -> Gradients:
    x, beta, threshold = node._saved_self, node._saved_beta, node._saved_threshold

    def gradient(g: Tensor, x: Tensor) -> Tensor:
        return aten.softplus_backward.default(g, x, beta, threshold)

    def second(needs: Sequence[bool], t: Tensor, g: Tensor, x: Tensor) -> Gradients:
        slope = gradient((wide := xp.widen(x)).new_ones(()), wide)
        # A slope whose square underflows counts as zero: its products are subnormal, and slow on a CPU.
        by_g = t * torch.threshold_(slope, math.sqrt(torch.finfo(slope.dtype).tiny), 0.0)
        return by_g, slope.mul_(-beta).add_(beta).mul_(by_g).mul_(g)

    return closed_form(results, second, gradient, given[0], x)


def _softmax(node: Node, given: Gradients, results: Gradients) -> Gradients | None:
    y, (dim,) = node._saved_result, saved(node, "dim")
    if y.is_nested or y.layout is not torch.strided or not y.ndim:
        return None

    def gradient(g: Tensor, y: Tensor) -> Tensor:
        return aten._softmax_backward_data.default(g, y, dim, y.dtype)

    def curvature(t: Tensor, g: Tensor, y: Tensor) -> Tensor:
        scratch = g * y
        g_dot = scratch.sum(dim, keepdim=True)
        t_dot = torch.mul(t, y, out=scratch).sum(dim, keepdim=True)
        return torch.sub(g, g_dot, out=scratch).mul_(t).addcmul_(g, t_dot, value=-1)

    return Smooth(gradient, curvature).attached(results, given[0], y)


RULES = {
    "SiluBackward0": Rule(_silu, "speed", is_unrecorded=True, is_eager=True),
    "GeluBackward0": Rule(_gelu, "speed", is_eager=True),
    "SoftplusBackward0": Rule(_softplus, "speed", is_eager=True, pays=has_large_output),
    "SoftmaxBackward0": Rule(_softmax, "speed", is_eager=True),
    "SafeSoftmaxBackward0": Rule(_softmax, "speed", is_eager=True),
}
