"""Vector norms, and the distances and standard deviations that are built on them.

At a zero vector torch takes a norm's gradient to be zero, but gets there by masking a division by zero
afterwards, so the second derivative is NaN. Here the zero is kept away from the division instead.
"""

import math
from functools import partial

import torch
from torch import Tensor

from purepen._torch.arrays import widen
from purepen._torch.compat.private import Node
from purepen._torch.rules.common import with_derivatives_of
from purepen._torch.rules.rewrites.general import rewrite, safe_sqrt, saved
from purepen._torch.rules.rule import Gradients, Rule, rewritten

Dims = list[int] | tuple[int, ...] | None

_PIECEWISE_LINEAR = (0, 1, math.inf, -math.inf)
# Beyond this many entries, the differences of all pairs are not worth holding for a Euclidean distance.
_MAX_DIFFERENCES = 2**22


def _safe_norm(x: Tensor, p: float, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The `p`-norm, with every derivative zero at a zero vector and, unless `p` is 2, a zero entry."""
    x = widen(x)
    if p in _PIECEWISE_LINEAR:
        return torch.linalg.vector_norm(x, p, dim, keepdim)
    zero = torch.linalg.vector_norm(x.detach(), p, dim, True) == 0
    x = x + zero
    if p != 2:
        x = torch.where(x == 0, 0, x)
    norm = torch.linalg.vector_norm(x, p, dim, keepdim)
    return norm.masked_fill(zero.reshape(norm.shape), 0)


def _norm(order: str, has_dims: bool, node: Node, given: Gradients, results: Gradients) -> Gradients | None:
    """`order` is the node's name for `p`."""
    p = saved(node, order)
    if p in _PIECEWISE_LINEAR:
        return None
    dim, keepdim = (saved(node, "dim") or None, node._saved_keepdim) if has_dims else (None, False)
    x, (g,), (result,) = node._saved_self, given, results
    if p not in (2, None):
        return rewritten(lambda x: _safe_norm(x, p, dim, keepdim), [x], given, results)
    assert g is not None
    assert result is not None
    length = node._saved_result
    for axis in sorted(axis % x.ndim for axis in dim) if dim and x.ndim and not keepdim else ():
        g, length = g.unsqueeze(axis), length.unsqueeze(axis)
    return [(g * (x / length.masked_fill(length == 0, math.inf))).to(result.dtype)]


def renorm(x: Tensor, p: float, dim: int, limit: float) -> Tensor:
    length = _safe_norm(x, p, [axis for axis in range(x.ndim) if axis != dim % x.ndim], keepdim=True)
    within = length <= limit
    return x * (limit / (length.masked_fill(within, 1) + 1e-7)).masked_fill(within, 1)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel's backward takes the norm for a constant: its second derivative is silently wrong."""
    wide = widen(v)
    # To this op, dim=-1 means the norm of the whole tensor.
    others = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]
    length = torch.linalg.vector_norm(wide, 2, others, keepdim=True) if others else wide.abs()
    return (wide * (g / length)).to(v.dtype)


def _std_mean(x: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> Gradients:
    """A minibatch standard deviation is zero at any feature that a ReLU has switched off for the batch."""
    variance, mean = torch.var_mean(widen(x), dim, correction=correction, keepdim=keepdim)
    return safe_sqrt(variance), mean


def _from_product(x1: Tensor, x2: Tensor, known: Tensor) -> Tensor:
    """The `known` Euclidean distances, with the derivatives of a matrix product."""
    # Distances do not depend on the origin, but the cancellation below does.
    centre = widen(x2).detach().mean(-2, keepdim=True).nan_to_num(0, 0, 0)
    x1, x2 = x1 - centre, x2 - centre
    squares = x1.square().sum(-1).unsqueeze(-1) + x2.square().sum(-1).unsqueeze(-2) - 2 * (x1 @ x2.mT)
    return safe_sqrt(with_derivatives_of(squares, widen(known).square()))


def cdist(x1: Tensor, x2: Tensor, p: float, known: Tensor | None = None) -> Tensor:
    """The distance from each row of `x1` to each of `x2`, whose value may be `known` already."""
    if p == 2 and max(x1.numel() * x2.shape[-2], x2.numel() * x1.shape[-2]) > _MAX_DIFFERENCES:
        if known is None:
            known = torch.cdist(widen(x1).detach(), widen(x2).detach(), 2, "donot_use_mm_for_euclid_dist")
        return _from_product(x1, x2, known)
    differences = x1.unsqueeze(-2) - x2.unsqueeze(-3)
    if p == 0:
        return differences.sign().abs().sum(-1)
    if p == math.inf:
        # cdist gives each tied coordinate the whole gradient, where a norm would share it out.
        sizes = differences.abs()
        largest = sizes.detach().amax(-1, keepdim=True)
        return with_derivatives_of((sizes * (sizes == largest)).sum(-1), largest.squeeze(-1))
    return _safe_norm(differences, p, [-1])


def pdist(input: Tensor, p: float = 2) -> Tensor:
    size = input.shape[0]
    rows, columns = torch.triu_indices(size, size, 1, device=input.device)
    return cdist(input, input, p).flatten().index_select(0, rows * size + columns)


RULES = {
    "LinalgVectorNormBackward0": Rule(partial(_norm, "ord", True), "nan"),
    **dict.fromkeys(["NormBackward0", "NormBackward2"], Rule(partial(_norm, "p", False), "nan")),
    **dict.fromkeys(["NormBackward1", "NormBackward3"], Rule(partial(_norm, "p", True), "nan")),
    "RenormBackward0": rewrite(renorm, "nan", "self p dim maxnorm"),
    "WeightNormInterfaceBackward0": rewrite(weight_norm, "missing", "v g dim"),
    "StdBackward0": rewrite(_std_mean, "nan", "self dim correction keepdim"),
    "StdMeanBackward0": rewrite(_std_mean, "nan", "self dim correction keepdim"),
    "DistBackward0": rewrite(lambda a, b, p: _safe_norm(a - b, p), "nan", "self other p"),
    "EuclideanDistBackward0": rewrite(_from_product, "nan", "x1 x2 result"),
    "CdistBackward0": rewrite(cdist, "missing", "x1 x2 p result"),
    "PdistBackward0": rewrite(pdist, "missing", "self p"),
}
