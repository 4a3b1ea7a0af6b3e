"""`det`, whose backward pass under `vmap` takes an SVD, with no derivative where singular values tie."""

import torch
from torch import Tensor

from purepen._torch.compat.private import is_tracing
from purepen._torch.rules.rewrites.general import rewrite
from purepen._torch.rules.rule import is_eager

# Up to this size a determinant is spelled out as a polynomial, which is right at singular matrices too.
_SMALL = 3


def _by_cofactors(rows: list[list[Tensor]]) -> Tensor:
    first, *rest = rows
    if not rest:
        return first[0]
    minors = (_by_cofactors([row[:at] + row[at + 1 :] for row in rest]) for at in range(len(first)))
    terms = [(-1) ** at * entry * minor for at, (entry, minor) in enumerate(zip(first, minors, strict=True))]
    return sum(terms[1:], terms[0])


def _det(x: Tensor) -> Tensor:
    if x.shape[-1] <= _SMALL:
        return _by_cofactors([list(row.unbind(-1)) for row in x.unbind(-2)])
    # Each route is shown a harmless matrix where the other applies.
    singular = torch.linalg.det(x.detach()) == 0
    harmless = torch.arange(1, x.shape[-1] + 1, dtype=x.dtype, device=x.device).diag()
    sign, log = torch.linalg.slogdet(torch.where(singular[..., None, None], harmless, x))
    by_svd = torch.linalg.det(torch.where(singular[..., None, None], x, harmless))
    return torch.where(singular, by_svd, sign * log.exp())


def in_forward_mode(input: Tensor) -> Tensor:
    """The native tangent is computed from an LU factorisation that no gradient goes through."""
    size = input.shape[-1] if input.ndim > 1 else 0
    if not size or input.shape[-2] != size or input.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    if size <= _SMALL:
        return _det(input) * 1
    permutation, _, upper = torch.linalg.lu(input)
    return torch.linalg.det(permutation.detach()) * upper.diagonal(0, -2, -1).prod(-1)


def _needs_rewrite(x: Tensor) -> bool:
    size = x.shape[-1]
    return size > 0 and not x.is_complex() and (size <= _SMALL or not is_eager() or is_tracing())


RULES = {"LinalgDetBackward0": rewrite(_det, "nan", "A", _needs_rewrite)}
