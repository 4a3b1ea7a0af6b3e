"""`grid_sample` on a fixed grid, as an augmentation uses it: a linear map, by its first-order kernels."""

import torch
from torch import Tensor

from purepen._torch.arrays import Argument, Context
from purepen._torch.compat import private
from purepen._torch.rules.rewrites.sampling import MODES, PADDINGS, by_indexing, spellings


class PurepenSample(torch.autograd.Function):
    """Samples `x`; or, given the image's `shape`, spreads `x` back. Each is the other's derivative."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, grid: Tensor, options: Argument, shape: torch.Size | None) -> Tensor:
        ctx.options, ctx.shape = options, x.shape if shape is None else None
        ctx.save_for_backward(grid)
        ctx.set_materialize_grads(False)
        if shape is None:
            return torch.grid_sampler(x, grid, *options)
        spread = getattr(torch.ops.aten, f"grid_sampler_{x.ndim - 2}d_backward")
        return spread(x, x.new_zeros(()).expand(shape), grid, *options, [True, False])[0]

    @staticmethod
    def backward(ctx: Context, g: Tensor | None) -> tuple[Tensor | None, ...]:
        by_x = None if g is None else PurepenSample.apply(g, *ctx.saved_tensors, ctx.options, ctx.shape)
        return by_x, None, None, None


def sample(input: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    if grid.requires_grad or private.in_transform():
        return by_indexing(input, grid, mode, padding, align_corners)
    return PurepenSample.apply(input, grid, (MODES.index(mode), PADDINGS.index(padding), align_corners), None)


_KERNELS = ["grid_sampler_2d_backward", "grid_sampler_3d_backward"]
RULES = [rule._replace(kernels=_KERNELS) for rule in spellings(sample, "speed")]
