"""Distances: `cdist` and `pdist` have no second derivative, and the others a NaN one at zero."""

import math

import torch
from torch import Tensor

from purepen._torch.arrays import HALF
from purepen._torch.rules.common import autocast_to_float32, builtin, with_derivatives_of
from purepen._torch.rules.rewrites.norms import safe_norm
from purepen._torch.rules.rewrites.spread import safe_sqrt
from purepen._torch.rules.rule import Rule
from purepen._torch.settings import autocast_off

_AUTOMATIC = "use_mm_for_euclid_dist_if_necessary"
_PRODUCT = "use_mm_for_euclid_dist"
_EXACT = "donot_use_mm_for_euclid_dist"

# Beyond this many rows, torch's automatic mode takes Euclidean distances from a matrix product.
_PRODUCT_ROWS = 25
# Beyond this many entries, the differences of all pairs are not worth holding for a Euclidean distance.
_MAX_DIFFERENCES = 2**22


def _from_differences(x1: Tensor, x2: Tensor, p: float) -> Tensor:
    differences = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    if p == 0:
        return differences.sign().abs().sum(-1)
    if p == math.inf:
        # cdist gives each tied coordinate the whole gradient, where a norm would share it out.
        sizes = differences.abs()
        largest = sizes.detach().amax(-1, keepdim=True)
        return with_derivatives_of((sizes * (sizes == largest)).sum(-1), largest.squeeze(-1))
    return safe_norm(differences, p, -1)


def _squares_from_product(x1: Tensor, x2: Tensor) -> Tensor:
    # Distances do not depend on the origin, but the cancellation below does.
    centre = x2.detach().mean(-2, keepdim=True).nan_to_num(0, 0, 0)
    x1, x2 = x1 - centre, x2 - centre
    return x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2) - 2 * (x1 @ x2.mT)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _AUTOMATIC) -> Tensor:
    to_itself = x1 is x2
    x1, x2 = autocast_to_float32(x1), autocast_to_float32(x2)
    if (
        min(x1.ndim, x2.ndim) < 2
        or x1.shape[-1] != x2.shape[-1]
        or x1.dtype != x2.dtype
        or not x1.is_floating_point()
        or 0 in (x1.numel(), x2.numel())
        or p < 0
        or compute_mode not in (_AUTOMATIC, _PRODUCT, _EXACT)
    ):
        return NotImplemented
    rows1, rows2 = x1.shape[-2], x2.shape[-2]
    many_rows = max(rows1, rows2) > _PRODUCT_ROWS
    with autocast_off(x1.device):
        if p == 2 and (compute_mode == _PRODUCT or (compute_mode == _AUTOMATIC and many_rows)):
            squares = _squares_from_product(x1, x2)
            if to_itself:
                squares = squares * (1 - torch.eye(rows1, dtype=x1.dtype, device=x1.device))
            return safe_sqrt(squares)
        if x1.dtype in HALF:
            return NotImplemented
        if p == 2 and max(x1.numel() * rows2, x2.numel() * rows1) > _MAX_DIFFERENCES:
            exact = torch.cdist(x1.detach(), x2.detach(), compute_mode=_EXACT)
            return safe_sqrt(with_derivatives_of(_squares_from_product(x1, x2), exact.square()))
        return _from_differences(x1, x2, p)


def pdist(input: Tensor, p: float = 2) -> Tensor:
    square = cdist(input, input, p, _EXACT) if input.ndim == 2 else NotImplemented
    if square is NotImplemented:
        return NotImplemented
    size = len(input)
    rows, columns = torch.triu_indices(size, size, 1, device=input.device)
    return square.flatten().index_select(0, rows * size + columns)


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    if not (input.is_floating_point() and other.is_floating_point()):
        return NotImplemented
    if not input.is_cpu:
        input, other = autocast_to_float32(input), autocast_to_float32(other)
    return safe_norm(input - other, p, None)


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The default `eps` already keeps equal points apart."""
    if eps != 0 or not x1.is_floating_point():
        return NotImplemented
    return safe_norm(x1 - x2, p, -1, keepdim)


RULES = [
    Rule([torch.cdist], cdist, "missing"),
    Rule([torch.pdist], builtin(pdist), "missing"),
    Rule([torch.dist, Tensor.dist], builtin(dist), "nan"),
    Rule([torch.pairwise_distance], builtin(pairwise_distance), "nan"),
]
