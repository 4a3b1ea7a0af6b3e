"""Standard deviations, whose native second derivative is NaN where all the values are equal.

A minibatch standard deviation meets that at any feature which a ReLU has switched off for the whole batch.
"""

import torch
from torch import Tensor

from purepen._torch.arrays import Argument, widen
from purepen._torch.rules.rule import Rule


def safe_sqrt(square: Tensor) -> Tensor:
    """The square root, with value and every derivative zero where `square` is not positive."""
    zero = square <= 0
    return square.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def std(input: Tensor, *args: Argument, **kwargs: Argument) -> Tensor:
    if not input.is_floating_point() or kwargs.get("out") is not None:
        return NotImplemented
    return safe_sqrt(torch.var(widen(input), *args, **kwargs)).to(input.dtype)


def std_mean(input: Tensor, *args: Argument, **kwargs: Argument) -> tuple[Tensor, Tensor]:
    if not input.is_floating_point():
        return NotImplemented
    variance, mean = torch.var_mean(widen(input), *args, **kwargs)
    return safe_sqrt(variance).to(input.dtype), mean.to(input.dtype)


RULES = [Rule([torch.std, Tensor.std], std, "nan"), Rule([torch.std_mean], std_mean, "nan")]
