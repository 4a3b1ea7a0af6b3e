"""Batch normalisation in training mode, with its second derivative in closed form.

`layer_norm`'s formulas hold, with the means over all of a channel's numbers. The weight is constant there, so
torch's first-order kernel gives two of the three sums for free.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._torch.arrays import widen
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
        return (standardised(x, _all_but_channels(x), self.eps)[0] * weight.view(-1, *[1] * (x.ndim - 2))).to(
            x.dtype
        )

    def gradients(self, g: Tensor, saved: Saved, wanted: list[bool]) -> Sequence[Tensor]:
        return self._backward(g, *saved)

    def bias_gradient(self, g: Tensor) -> Tensor:
        return g.sum(_all_but_channels(g))

    def input_gradient(self, g: Tensor, saved: Saved) -> tuple[Tensor, Sequence[Tensor]]:
        gradient, gz, _ = self._backward(g, *saved)
        return gradient, [gradient, gz]

    def second(self, v: Tensor, g: Tensor, saved: Saved, kept: Sequence[Tensor]) -> Sequence[Tensor]:
        (x, *numbers), (gradient, gz) = saved, kept
        weight, mean, r = map(widen, numbers)
        p, vz, _ = self._backward(v, x, torch.ones_like(weight), mean, r)
        # By batch norm's own kernels, which work in float32 and need no wider copy of a half tensor.
        zeros, ones = torch.zeros_like(mean), torch.ones_like(mean)
        gp = self._backward(g, p, weight, zeros, ones, wanted=[False, True, False])[1]
        of_x, *others = torch.stack([weight * gp * r, vz, weight * gz]).mul_(r * (-r.shape[0] / x.numel()))
        by_x = torch.native_batch_norm(x, of_x, None, mean, ones, False, 0.0, 0.0)[0]
        for part, factor in zip((gradient, p), others, strict=True):
            by_x.addcmul_(part, _by_channel(factor, x))
        return p.mul_(_by_channel(weight, x)), by_x, gp

    def _backward(
        self,
        g: Tensor,
        x: Tensor,
        weight: Tensor,
        mean: Tensor,
        r: Tensor,
        wanted: Sequence[bool] = (True,) * 3,
    ) -> Sequence[Tensor]:
        """The input gradient, and each channel's sums of `g * z` and of `g`."""
        kernel = aten.native_batch_norm_backward.default
        return kernel(g, x, widen(weight), None, None, widen(mean), widen(r), True, self.eps, wanted)


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _by_channel(numbers: Tensor, x: Tensor) -> Tensor:
    return numbers.to(x.dtype).view(-1, *[1] * (x.ndim - 2))
