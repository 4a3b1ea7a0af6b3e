"""Group norm.

In one group, write `z = (x - mean) * r` for the normalised input, `u = weight * g` for the gradient that
reaches it, `t` for the tangent of the input gradient, and `<a>` for the group's mean. Then

    input gradient  = r * (u - <u> - z <uz>)
    by g            = weight * r * (t - <t> - z <tz>)
    by x            = -r² * (<tz> (u - <u>) + <uz> (t - <t>) + z (<ut> - <u><t> - 3 <uz><tz>))

torch's first-order kernel gives the first two and, for free, most of the sums that the third needs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from purepen._torch.arrays import widen
from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.rules.common import layout_of
from purepen._torch.rules.normalisation.common import gradients, standardised, wide_product
from purepen._torch.rules.rule import Gradients, Rule

_backward = torch.ops.aten.native_group_norm_backward.default
MOST_GROUPS = 65_535
"""CUDA's kernel has the groups on an axis of its launch grid that is no longer than this."""


class GroupNorm(NamedTuple):
    """A `common.Norm`."""

    groups: int

    def spelled_out(self, x: Tensor, weight: Tensor | None, r: Tensor) -> Tensor:
        z = standardised(x.unflatten(1, (self.groups, -1)), range(2, x.ndim + 1), r).flatten(1, 2)
        return z if weight is None else z * weight.view(-1, *[1] * (x.ndim - 2))

    def bias_gradient(self, g: Tensor, like: Tensor) -> Tensor:
        return g.sum([0, *range(2, g.ndim)])

    def second(
        self, t: Tensor, g: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, r: Tensor, by_x: Tensor
    ) -> Gradients:
        like, gain = x, r.new_ones(x.shape[1]) if weight is None else weight
        t, g, x = (a.reshape(*x.shape[:2], -1).contiguous() for a in (t, g, x))
        _, gz, g_sums = _project(g, x, mean, r, sums_only=True)
        projected, tz, t_sums = _project(t, x, mean, r, sums_only=False)
        scratch = wide_product(g, t)

        # From here on the axes are (sample, group, channel in group, position).
        shape, size = (*mean.shape, -1, x.shape[2]), x.numel() // mean.numel()
        gt, gz, g_sums, tz, t_sums = (
            widen(sums).view(*mean.shape, -1, 1) for sums in (scratch.sum(2), gz, g_sums, tz, t_sums)
        )
        w, mean, r = (
            widen(gain).view(self.groups, -1, 1),
            widen(mean)[..., None, None],
            widen(r)[..., None, None],
        )
        ut, uz, u_mean, t_z, t_mean = (
            sums.sum(2, keepdim=True) / size for sums in (w * gt, w * gz, w * g_sums, tz, t_sums)
        )

        by_weight = None if weight is None else (r * (gt - t_mean * g_sums - t_z * gz)).sum(0).flatten()
        slope = -(r**3) * (ut - u_mean * t_mean - 3 * uz * t_z)
        by_x = torch.mul(x.view(shape), slope, out=scratch.view(shape))
        by_x.add_(r**2 * (t_z * u_mean + uz * t_mean) - slope * mean)
        by_x.addcmul_(g.view(shape), -(r**2) * t_z * w).addcmul_(t.view(shape), -(r**2) * uz)
        both = projected.mul_(gain[:, None]), scratch
        return *(a.view(like.shape).contiguous(memory_format=layout_of(like)) for a in both), by_weight


def _project(g: Tensor, x: Tensor, mean: Tensor, r: Tensor, *, sums_only: bool) -> Sequence[Tensor]:
    """The input gradient under a weight of one; and each sample's and channel's sums of `g * z` and of `g`.

    The kernel would add those sums over the batch, so it is shown the batch as one sample's channels.
    """
    samples, channels, positions = x.shape
    if private.is_tracing():  # the kernel's number of groups cannot be symbolic
        dtype, (g, x) = x.dtype, (widen(tensor).view(*mean.shape, -1, positions) for tensor in (g, x))
        z = (x - mean[..., None, None]) * (r := r[..., None, None])
        by_x = r * (g - g.mean((2, 3), keepdim=True) - z * (g * z).mean((2, 3), keepdim=True))
        return by_x.flatten(1, 2).to(dtype), (g * z).sum(3).flatten(1), g.sum(3).flatten(1)
    if mean.numel() > MOST_GROUPS and samples > 1:
        parts = (tensor.split(max(1, MOST_GROUPS // mean.shape[1])) for tensor in (g, x, mean, r))
        slabs = [_project(*slab, sums_only=sums_only) for slab in zip(*parts, strict=True)]
        return list(map(torch.cat, zip(*slabs, strict=True)))
    tensors = g.view(1, -1, positions), x.view(1, -1, positions), mean.view(1, -1), r.view(1, -1)
    sizes = 1, samples * channels, positions, mean.numel()
    by_x, gz, g_sums = _backward(*tensors, r.new_ones(sizes[1]), *sizes, (not sums_only, True, True))
    return x[:, :0] if sums_only else by_x.view(x.shape), gz.view(samples, -1), g_sums.view(samples, -1)


def _group_norm(node: Node, given: Gradients, results: Gradients) -> Gradients | None:
    g, *of_statistics = given
    if g is None or any(other is not None for other in of_statistics):
        return None
    saved = node._saved_input, node._saved_weight, node._saved_result1, node._saved_result2
    return gradients(GroupNorm(node._saved_group), g, results, *saved)


RULES = {"NativeGroupNormBackward0": Rule(_group_norm, "third", is_unrecorded=True)}
