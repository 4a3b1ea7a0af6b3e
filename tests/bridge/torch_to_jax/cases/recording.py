"""What only a custom Function or a decomposition reaches."""

import torch
from torch.nn import functional as F

from tests.bridge.torch_to_jax.cases.common import INDEX, case, flat


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.detach() * x.data**2

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


@case((3,))
def detach_inside_a_function(x):
    return Cube.apply(x)


@case((3, 4))
def decomposed(x):
    losses = F.mse_loss(x, x.sin()), F.smooth_l1_loss(x, x.cos()), F.cross_entropy(x, INDEX[0])
    indexed = (
        x.index_add(0, INDEX[0], x.sin()),
        x.index_fill(1, INDEX[0, :1], 2.0),
        x.index_copy(0, INDEX[0], x.exp()),
    )
    others = (
        x.sigmoid().logit(),
        x[0].diag_embed(),
        x.trace(),
        x.rot90(),
        x[0].outer(x[1]),
        x.renorm(2, 0, 1.0),
    )
    return flat(
        *losses, *indexed, *others, x.clone().xlogy_(x.exp()), x.nansum(), torch.linalg.cross(x.T, x.T.exp())
    )
