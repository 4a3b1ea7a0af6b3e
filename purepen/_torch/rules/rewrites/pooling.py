"""Power-average pooling, whose native second derivative is NaN on a window of zeros."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.rules.rule import Rule


def lp_pool(
    average: Callable[..., Tensor],
    rank: int,
    input: Tensor,
    norm_type: float,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    ceil_mode: bool = False,
) -> Tensor:
    if not 1 < norm_type < math.inf or not input.is_floating_point():
        return NotImplemented
    if norm_type < 2:
        input = torch.where(input == 0, 0, input)
    window = (kernel_size,) * rank if isinstance(kernel_size, int) else kernel_size
    total = average(
        input.pow(norm_type), window, window if stride is None else stride, 0, ceil_mode
    ) * math.prod(window)
    zero = total == 0
    return torch.where(zero, 0, torch.where(zero, 1, total).pow(1 / norm_type))


RULES = [
    Rule([F.lp_pool1d], partial(lp_pool, F.avg_pool1d, 1), "nan"),
    Rule([F.lp_pool2d], partial(lp_pool, F.avg_pool2d, 2), "nan"),
    Rule([F.lp_pool3d], partial(lp_pool, F.avg_pool3d, 3), "nan"),
]
