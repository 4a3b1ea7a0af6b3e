"""Batch normalisation in training mode, with its second derivative in closed form.

`layer_norm`'s formulas hold, with the means over all of a channel's numbers. The weight is constant there, so
torch's first-order kernel gives two of the three sums for free.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._torch.rules.fast.closed_form import PurepenNorm, Saved
from purepen._torch.rules.rewrites.normalisation import standardised

aten = torch.ops.aten


class PurepenBatchNorm(PurepenNorm):
    pass


@dataclasses.dataclass(frozen=True)
class BatchNorm:
    """`closed_form.Norm`."""

    running_mean: Tensor | None
    running_var: Tensor | None
    momentum: float
    eps: float

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        running = self.running_mean, self.running_var
        return torch.native_batch_norm(x, weight, bias, *running, True, self.momentum, self.eps)

    def spelled_out(self, x: Tensor, weight: Tensor) -> Tensor:
        return standardised(x, _all_but_channels(x), self.eps)[0] * _by_channel(weight, x)

    def gradients(self, g: Tensor, saved: Saved, wanted: list[bool]) -> Sequence[Tensor]:
        return self._backward(g, *saved)

    def bias_gradient(self, g: Tensor) -> Tensor:
        return g.sum(_all_but_channels(g))

    def input_gradient(self, g: Tensor, saved: Saved) -> tuple[Tensor, Sequence[Tensor]]:
        gradient, gz, _ = self._backward(g, *saved)
        return gradient, [gradient, gz]

    def second(self, v: Tensor, g: Tensor, saved: Saved, kept: Sequence[Tensor]) -> Sequence[Tensor]:
        (x, weight, mean, r), (gradient, gz) = saved, kept
        p, vz, _ = self._backward(v, x, torch.ones_like(weight), mean, r)
        scratch = g * p
        gp = scratch.sum(_all_but_channels(x))
        factors = torch.stack([weight * gp * r, vz, weight * gz]).mul_(r * (-len(r) / x.numel()))
        of_x, of_gradient, of_p = factors.view(3, -1, *[1] * (x.ndim - 2))
        by_x = torch.sub(x, _by_channel(mean, x), out=scratch).mul_(of_x)
        by_x.addcmul_(gradient, of_gradient).addcmul_(p, of_p)
        return p.mul_(_by_channel(weight, x)), by_x, gp

    def _backward(self, g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, r: Tensor) -> Sequence[Tensor]:
        """The input gradient, and each channel's sums of `g * z` and of `g`."""
        kernel = aten.native_batch_norm_backward.default
        return kernel(g, x, weight, None, None, mean, r, True, self.eps, [True] * 3)


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _by_channel(numbers: Tensor, x: Tensor) -> Tensor:
    return numbers.view(-1, *[1] * (x.ndim - 2))
