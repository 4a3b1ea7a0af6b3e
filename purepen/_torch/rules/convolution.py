"""Convolution, with a second derivative made of its first-order kernels.

torch's own takes a slow kernel for the weights, and loops over the groups.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from purepen._torch import arrays as xp
from purepen._torch.arrays import Context
from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.rules.common import batched, in_front
from purepen._torch.rules.rule import Gradients, Rule, closed_form

_backward = torch.ops.aten.convolution_backward.default


class Convolution(NamedTuple):
    """The op's arguments after its tensors."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.convolution(x, weight, None, *self)

    def weight_gradient(self, g: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Reads only the shape and layout of `weight`."""
        return _backward(g, x, weight, None, *self, (False, True, False))[1]

    def of_input_gradient(self, needs: Sequence[bool], t: Tensor, g: Tensor, weight: Tensor) -> Gradients:
        """The gradients by `g` and `weight` of the input gradient along `t`."""
        by_weight = _backward(g, t, weight, None, *self, (False, True, False))[1] if needs[1] else None
        return torch.convolution(t, weight, None, *self) if needs[0] else None, by_weight

    def of_both_gradients(
        self, needs: Sequence[bool], t: Tensor | None, u: Tensor | None, g: Tensor, x: Tensor, weight: Tensor
    ) -> Gradients:
        """The gradients by `g`, `x` and `weight` of the input's along `t` and the weight's along `u`."""
        by_g, by_weight = (None, None) if t is None else self.of_input_gradient(needs[::2], t, g, weight)
        if u is None:
            return by_g, None, by_weight
        if needs[0]:
            by_g = self(x, u) if by_g is None else by_g + self(x, u)
        return by_g, _backward(g, x, u, None, *self, (True, False, False))[0] if needs[1] else None, by_weight


def convolution_of(node: Node) -> Convolution:
    return tuple.__new__(Convolution, private.convolution_settings(node))


def _is_much_work(node: Node) -> bool:
    """Whether a convolution is large: by its groups, its output, or its estimated multiplications."""
    shape = node._input_metadata[0].shape
    return node._saved_groups > 2 or math.prod(shape) * max(8, shape[1]) >= 8 * xp.SMALL


def _convolution(node: Node, given: Gradients, results: Gradients) -> Gradients | None:
    (g,), (by_x, by_weight, by_bias), weight = given, results, node._saved_weight
    if private.in_forward_mode():
        return None
    convolution = convolution_of(node)
    if by_weight is None and by_bias is None and not private.in_transform():
        return *closed_form([by_x], convolution.of_input_gradient, None, g, weight), None, None
    if private.in_transform():
        if by_x is None or by_weight is not None or by_bias is not None or batched(weight):
            return None
        return PurepenFolded.apply(by_x.detach(), g, weight, convolution.of_input_gradient), None, None
    assert g is not None
    found = closed_form(results[:2], convolution.of_both_gradients, None, g, node._saved_input, weight)
    return *found, by_bias if by_bias is None else g.sum([0, *range(2, g.ndim)])


class PurepenFolded(torch.autograd.Function):
    """An input gradient inside `torch.func`. A mapped axis joins the batch's, so one kernel serves all."""

    @staticmethod
    def forward(known: Tensor, g: Tensor, weight: Tensor, second: object) -> Tensor:
        return known.detach()

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor, Tensor, Tensor, object], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:3])
        ctx.second = inputs[3]

    @staticmethod
    def backward(ctx: Context, t: Tensor) -> Gradients:
        return None, *ctx.second(ctx.needs_input_grad[1:], t, *ctx.saved_tensors), None

    @staticmethod
    def vmap(info: Context, in_dims: Sequence[int | None], *inputs: Tensor) -> tuple[Tensor, int]:
        known, g = map(functools.partial(in_front, info.batch_size), inputs[:2], in_dims)
        folded = PurepenFolded.apply(known.flatten(0, 1), g.flatten(0, 1), *inputs[2:])
        return folded.unflatten(0, known.shape[:2]), 0


RULES = {"ConvolutionBackward0": Rule(_convolution, "speed", pays=_is_much_work)}
