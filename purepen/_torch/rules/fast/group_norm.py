"""Group normalisation of a (samples, channels, positions) tensor, with its second derivative in closed form.

In one group, write `z = (x - mean) * r` for the normalised input, `u = weight * g` for the gradient that
reaches it, `v` for the cotangent of the input gradient, and `<a>` for the group's mean. Then

    input gradient  = r * (u - <u> - z <uz>)
    cotangent of g  = weight * r * (v - <v> - z <vz>)
    cotangent of x  = -r² * (<vz> (u - <u>) + <uz> (v - <v>) + z (<uv> - <u><v> - 3 <uz><vz>))

torch's first-order kernel gives the first two and, for free, most of the sums that the third needs.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._torch.arrays import widen
from purepen._torch.compat import private
from purepen._torch.rules.fast.closed_form import PurepenNorm, Saved
from purepen._torch.rules.fast.common import wide_product
from purepen._torch.rules.rewrites.normalisation import standardised

aten = torch.ops.aten
MOST_GROUPS = 65_535
"""CUDA's kernel has the groups on an axis of its launch grid that is no longer than this."""


class PurepenGroupNorm(PurepenNorm):
    pass


@dataclasses.dataclass(frozen=True)
class GroupNorm:
    """`closed_form.Norm`."""

    groups: int
    eps: float

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        samples, channels, positions = x.shape
        return torch.native_group_norm(x, weight, bias, samples, channels, positions, self.groups, self.eps)

    def spelled_out(self, x: Tensor, weight: Tensor) -> Tensor:
        z = standardised(x.reshape(x.shape[0], self.groups, -1), [2], self.eps)[0]
        return (z.view_as(x) * weight[:, None]).to(x.dtype)

    def gradients(self, g: Tensor, saved: Saved, wanted: list[bool]) -> Sequence[Tensor]:
        by_x, gz, g_sums = _project(g.contiguous(), *saved)
        return by_x, gz.sum(0), g_sums.sum(0)

    def bias_gradient(self, g: Tensor) -> Tensor:
        return g.sum((0, 2))

    def input_gradient(self, g: Tensor, saved: Saved) -> tuple[Tensor, Sequence[Tensor]]:
        by_x, *sums = _project(g.contiguous(), *saved)
        return by_x, sums

    def second(self, v: Tensor, g: Tensor, saved: Saved, kept: Sequence[Tensor]) -> Sequence[Tensor]:
        (x, weight, mean, r), (gz, g_sums) = saved, kept
        v, g = v.contiguous(), g.contiguous()
        projected, vz, v_sums = _project(v, x, torch.ones_like(weight), mean, r)
        scratch = wide_product(g, v)
        weight, mean, r, gz, g_sums, vz, v_sums = map(widen, (weight, mean, r, gz, g_sums, vz, v_sums))

        # From here on the axes are (sample, group, channel in group, position).
        shape = (*mean.shape, -1, x.shape[2])
        gv, gz, g_sums, vz, v_sums = (
            sums.view(*mean.shape, -1, 1) for sums in (scratch.sum(2), gz, g_sums, vz, v_sums)
        )
        w, mean, r = weight.view(mean.shape[1], -1, 1), mean[..., None, None], r[..., None, None]
        size = x.numel() // mean.numel()
        uv, uz, u_mean, v_z, v_mean = (
            sums.sum(2, keepdim=True) / size for sums in (w * gv, w * gz, w * g_sums, vz, v_sums)
        )

        by_weight = (r * (gv - v_mean * g_sums - v_z * gz)).sum(0).flatten()
        slope = -(r**3) * (uv - u_mean * v_mean - 3 * uz * v_z)
        by_x = torch.mul(x.view(shape), slope, out=scratch.view(shape))
        by_x.add_(r**2 * (v_z * u_mean + uz * v_mean) - slope * mean)
        by_x.addcmul_(g.view(shape), -(r**2) * v_z * w).addcmul_(v.view(shape), -(r**2) * uz)
        return projected.mul_(weight[:, None]), scratch, by_weight


def _project(g: Tensor, x: Tensor, weight: Tensor, mean: Tensor, r: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The input gradient, and the sums of `g * z` and of `g` for each sample and channel.

    The kernel would add those sums over the batch, so it is shown the batch as one sample's channels.
    """
    samples, channels, positions = x.shape
    if private.is_tracing():  # the kernel's number of groups cannot be symbolic
        dtype, (g, x) = x.dtype, (widen(tensor).view(*mean.shape, -1, positions) for tensor in (g, x))
        r = r[..., None, None]
        z, u = (x - mean[..., None, None]) * r, g * weight.view(mean.shape[1], -1, 1)
        by_x = r * (u - u.mean((2, 3), keepdim=True) - z * (u * z).mean((2, 3), keepdim=True))
        return by_x.flatten(1, 2).to(dtype), (g * z).sum(3).flatten(1), g.sum(3).flatten(1)
    if mean.numel() > MOST_GROUPS and samples > 1:
        parts = (tensor.split(max(1, MOST_GROUPS // mean.shape[1])) for tensor in (g, x, mean, r))
        slabs = [_project(g, x, weight, mean, r) for g, x, mean, r in zip(*parts, strict=True)]
        by_x, gz, g_sums = map(torch.cat, zip(*slabs, strict=True))
        return by_x, gz, g_sums
    g, x = (tensor.view(1, -1, positions) for tensor in (g, x))
    sizes = (1, samples * channels, positions, mean.numel())
    found = aten.native_group_norm_backward.default(
        g, x, mean.view(1, -1), r.view(1, -1), weight.repeat(samples), *sizes, [True] * 3
    )
    return found[0].view(samples, channels, positions), found[1].view(samples, -1), found[2].view(samples, -1)
