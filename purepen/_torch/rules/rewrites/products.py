"""The bilinear layer, which `vmap` would run one sample at a time, with a warning."""

import torch
from torch import Tensor

from purepen._torch.rules.common import batched, builtin
from purepen._torch.rules.rule import Rule


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        not batched(input1, input2, weight)
        or input1.shape[:-1] != input2.shape[:-1]
        or weight.shape[1:] != input1.shape[-1:] + input2.shape[-1:]
    ):
        return NotImplemented
    result = torch.einsum("...oj,...j->...o", torch.einsum("...i,oij->...oj", input1, weight), input2)
    return result if bias is None else result + bias


RULES = [Rule([torch.bilinear], builtin(bilinear), "vmap")]
