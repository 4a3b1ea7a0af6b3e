"""Layer norm.

In `group.py`'s notation, with `p = r * (t - <t> - z <tz>)`, its formulas become

    by g  = weight * p
    by x  = -r * (z <up> + <tz> * input gradient + <uz> p)

The weight runs along a row here, so the means that contain `u` are matrix-vector products.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from purepen._torch.arrays import widen
from purepen._torch.compat.private import Node
from purepen._torch.rules.normalisation.common import first, gradients, standardised, wide_product
from purepen._torch.rules.rule import Gradients, Rule, rewritten

_backward = torch.ops.aten.native_layer_norm_backward.default


class LayerNorm(NamedTuple):
    """A `common.Norm` over the last `axes`."""

    axes: int

    def spelled_out(self, x: Tensor, weight: Tensor | None, r: Tensor) -> Tensor:
        z = standardised(x, range(-self.axes, 0), r)
        return z if weight is None else z * weight

    def bias_gradient(self, g: Tensor, like: Tensor) -> Tensor:
        return g.sum_to_size(like.shape)

    def second(
        self, t: Tensor, g: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, r: Tensor, by_x: Tensor
    ) -> Gradients:
        shape, size = x.shape, math.prod(x.shape[-self.axes :])
        t, g, x, by_x = t.reshape(-1, size), g.reshape(-1, size), x.reshape(-1, size), by_x.reshape(-1, size)
        mean, r = mean.reshape(-1, 1), r.reshape(-1, 1)
        row = x.new_ones(size, dtype=r.dtype if x.is_cpu else None) if weight is None else weight.flatten()
        p = _backward(t, x, [size], mean, r, torch.ones_like(row), None, (True, False, False))[0]
        z, column, factor = (x - widen(mean)).mul_(r), widen(row)[:, None], widen(r) / -size
        scratch = wide_product(g, p)
        by_weight, up = None if weight is None else scratch.sum(0).view(weight.shape), scratch @ column
        uz = torch.mul(g, z, out=scratch) @ column
        tz = torch.mul(t, z, out=scratch).sum(1, keepdim=True)
        z.mul_(up * factor).addcmul_(by_x, tz * factor).addcmul_(p, uz * factor)
        return (p if weight is None else p.mul_(row)).view(shape), z.view(shape), by_weight


def _layer_norm(node: Node, given: Gradients, results: Gradients) -> Gradients | None:
    if (g := given[0]) is None or g.is_nested:
        return None
    saved = node._saved_input, node._saved_weight, node._saved_result1, node._saved_result2
    return gradients(LayerNorm(len(node._saved_normalized_shape)), g, results, *saved)


def _gradient_by_torch(node: Node, given: Gradients, results: Gradients) -> Gradients:
    """The rule for a graph in which `torch.autograd.grad` has taken the first derivative already."""
    norm, r = LayerNorm(len(node._saved_normalized_shape)), node._saved_rstd
    return rewritten(
        lambda g, x, mean, _, weight: first(norm, g, given, x, weight, r),
        (node._saved_grad_out, node._saved_input, None, None, node._saved_weight),
        given,
        results,
    )


RULES = {
    "NativeLayerNormBackward0": Rule(_layer_norm, "third"),
    "NativeLayerNormBackwardBackward0": Rule(_gradient_by_torch, "missing"),
}
