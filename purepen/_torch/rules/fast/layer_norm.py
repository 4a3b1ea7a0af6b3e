"""Layer normalisation of the rows of a matrix, with its second derivative in closed form.

In `group_norm`'s notation, with `p = r * (v - <v> - z <vz>)`, its formulas become

    cotangent of g  = weight * p
    cotangent of x  = -r * (z <up> + <vz> * input gradient + <uz> p)

The weight runs along a row here, so the means that contain `u` are matrix-vector products.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._torch.arrays import widen
from purepen._torch.rules.fast.closed_form import PurepenNorm, Saved
from purepen._torch.rules.fast.common import wide_product
from purepen._torch.rules.rewrites.normalisation import standardised

aten = torch.ops.aten


class PurepenLayerNorm(PurepenNorm):
    pass


@dataclasses.dataclass(frozen=True)
class LayerNorm:
    """`closed_form.Norm`."""

    eps: float

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        return torch.native_layer_norm(x, x.shape[1:], weight, bias, self.eps)

    def spelled_out(self, x: Tensor, weight: Tensor) -> Tensor:
        return (standardised(x, [1], self.eps)[0] * weight).to(x.dtype)

    def gradients(self, g: Tensor, saved: Saved, wanted: list[bool]) -> Sequence[Tensor]:
        return _backward(g, *saved, wanted)

    def bias_gradient(self, g: Tensor) -> Tensor:
        return g.sum(0)

    def input_gradient(self, g: Tensor, saved: Saved) -> tuple[Tensor, Sequence[Tensor]]:
        gradient = _backward(g, *saved, [True, False, False])[0]
        return gradient, [gradient]

    def second(self, v: Tensor, g: Tensor, saved: Saved, kept: Sequence[Tensor]) -> Sequence[Tensor]:
        (x, weight, mean, r), (gradient,) = saved, kept
        p = _backward(v, x, torch.ones_like(weight), mean, r, [True, False, False])[0]
        z, column, factor = (x - widen(mean)).mul_(r), widen(weight)[:, None], widen(r) / -x.shape[1]
        scratch = wide_product(g, p)
        by_weight, up = scratch.sum(0), scratch @ column
        uz = torch.mul(g, z, out=scratch) @ column
        vz = torch.mul(v, z, out=scratch).sum(1, keepdim=True)
        by_x = z.mul_(up * factor).addcmul_(gradient, vz * factor).addcmul_(p, uz * factor)
        return p.mul_(weight), by_x, by_weight


def _backward(
    g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, r: Tensor, wanted: list[bool]
) -> Sequence[Tensor]:
    """The kernel reads only the bias's shape, so the weight stands in for it."""
    return aten.native_layer_norm_backward.default(g, x, x.shape[1:], mean, r, weight, weight, wanted)
