"""What the norms' rules share. `mean` and `r`, one over the deviation, are what the forward kernel saved."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from purepen._torch import arrays as xp
from purepen._torch.rules.rule import Gradients, closed_form, is_eager, vjp


class Norm(Protocol):
    def spelled_out(self, x: Tensor, weight: Tensor | None, r: Tensor) -> Tensor:
        """The output without its bias, by ops that have any number of derivatives."""

    def bias_gradient(self, g: Tensor, like: Tensor) -> Tensor: ...

    def second(
        self, t: Tensor, g: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, r: Tensor, by_x: Tensor
    ) -> Gradients:
        """The gradients by `g`, `x` and `weight` of the input gradient `by_x` along `t`."""


def gradients(
    norm: Norm, g: Tensor, results: Gradients, x: Tensor, weight: Tensor | None, mean: Tensor, r: Tensor
) -> Gradients:
    """The `results` of a norm's node: those of the input, the weight and the bias."""
    by_x, by_weight, by_bias = results
    mean, r = mean.detach(), r.detach()
    if by_weight is not None or by_bias is not None or by_x is None or not (is_eager() and x.numel()):
        return first(norm, g, results, x, weight, r)
    found = closed_form(
        [by_x],
        lambda needs, *tensors: (*norm.second(*tensors), None, None, None),
        lambda g, x, weight, mean, r, by_x: first(norm, g, (by_x, None, None), x, weight, r),
        *(g, x, weight, mean, r, by_x.detach()),
    )
    return *found, None, None


def first(norm: Norm, g: Tensor, like: Gradients, x: Tensor, weight: Tensor | None, r: Tensor) -> Gradients:
    """The gradients that are `like` a node's results, by ops that have any number of derivatives."""
    found = vjp(norm.spelled_out, (x, weight, r), (like[0] is not None, like[1] is not None, False), [g])
    return *found[:2], None if like[2] is None else norm.bias_gradient(g, like[2]).to(like[2].dtype)


def standardised(x: Tensor, axes: Sequence[int], r: Tensor) -> Tensor:
    """`(x - mean) * r`, with both as functions of `x`. Some nodes save no epsilon, but `r` implies it."""
    centred = (x := xp.widen(x)) - x.mean(tuple(axes), keepdim=True)
    variance = centred.square().mean(tuple(axes), keepdim=True)
    r = xp.widen(r).reshape(variance.shape)
    return centred * (r * (1 + r * r * (variance - variance.detach())).rsqrt())


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """The product in a new tensor, of float32 at least."""
    return a.float().mul_(b) if a.dtype in xp.HALF else a * b
