"""The bilinear layer, which ``vmap`` would run one sample at a time, with a warning."""

import torch
from torch import Tensor

from .common import Table, batched, builtin


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        not batched(input1, input2, weight)
        or input1.shape[:-1] != input2.shape[:-1]
        or weight.shape[1:] != input1.shape[-1:] + input2.shape[-1:]
    ):
        return NotImplemented
    result = torch.einsum("...oj,...j->...o", torch.einsum("...i,oij->...oj", input1, weight), input2)
    return result if bias is None else result + bias


REWRITES: Table = {torch.bilinear: builtin(bilinear)}
