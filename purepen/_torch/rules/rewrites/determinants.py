"""`det`, whose backward pass under `vmap` takes an SVD, with no derivative where singular values tie."""

import torch
from torch import Tensor

from purepen._torch.arrays import HALF
from purepen._torch.rules.common import batched, builtin
from purepen._torch.rules.rule import Rule


def _by_cofactors(rows: list[list[Tensor]]) -> Tensor:
    first, *rest = rows
    if not rest:
        return first[0] * 1
    minors = (_by_cofactors([row[:at] + row[at + 1 :] for row in rest]) for at in range(len(first)))
    terms = [(-1) ** at * entry * minor for at, (entry, minor) in enumerate(zip(first, minors, strict=True))]
    return sum(terms[1:], terms[0])


def det(input: Tensor) -> Tensor:
    size = input.shape[-1] if input.ndim > 1 else 0
    if not size or input.shape[-2] != size or not input.is_floating_point() or input.dtype in HALF:
        return NotImplemented
    if size <= 3:  # a polynomial, right at singular matrices too
        return _by_cofactors([list(row.unbind(-1)) for row in input.unbind(-2)])
    if not batched(input):
        return NotImplemented
    # Each route is shown a harmless matrix where the other applies.
    singular = torch.linalg.det(input.detach()) == 0
    harmless = torch.arange(1, size + 1, dtype=input.dtype, device=input.device).diag()
    sign, log = torch.linalg.slogdet(torch.where(singular[..., None, None], harmless, input))
    by_svd = torch.linalg.det(torch.where(singular[..., None, None], input, harmless))
    return torch.where(singular, by_svd, sign * log.exp())


RULES = [Rule([torch.det, torch.linalg.det, Tensor.det], builtin(det), "vmap")]
