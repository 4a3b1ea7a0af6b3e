"""Standard deviations, whose native second derivative is NaN where all the values are equal.

A minibatch standard deviation meets that at any feature which a ReLU has switched off for the whole batch.
"""

from typing import Any

import torch
from torch import Tensor

from .common import Table, widened


def safe_sqrt(square: Tensor) -> Tensor:
    """The square root, with value and every derivative zero where ``square`` is not positive."""
    zero = square <= 0
    return square.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def std(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not input.is_floating_point() or kwargs.get("out") is not None:
        return NotImplemented
    return safe_sqrt(torch.var(widened(input), *args, **kwargs)).to(input.dtype)


def std_mean(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    if not input.is_floating_point():
        return NotImplemented
    variance, mean = torch.var_mean(widened(input), *args, **kwargs)
    return safe_sqrt(variance).to(input.dtype), mean.to(input.dtype)


REWRITES: Table = {torch.std: std, Tensor.std: std, torch.std_mean: std_mean}
