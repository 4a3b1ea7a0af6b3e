"""Vector norms, and what is built on them.

At a zero vector torch takes a norm's gradient to be zero, but gets there by masking a division by zero
afterwards, so the second derivative is NaN. Here the zero is kept away from the norm instead.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.arrays import widen
from purepen._torch.compat.features import find
from purepen._torch.rules.common import autocast_to_float32, builtin
from purepen._torch.rules.rule import Rule

Dims = int | Sequence[int] | None

_PIECEWISE_LINEAR = (0, 1, math.inf, -math.inf)


def safe_norm(
    x: Tensor, p: float, dim: Dims, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """The `p`-norm, with every derivative zero at a zero vector and, unless `p` is 2, a zero entry."""
    if p in _PIECEWISE_LINEAR:
        return torch.linalg.vector_norm(x, p, dim, keepdim, dtype=dtype)
    zero = torch.linalg.vector_norm(x.detach(), p, dim, True, dtype=dtype) == 0
    x = x + zero
    if p != 2:
        x = torch.where(x == 0, 0, x)
    norm = torch.linalg.vector_norm(x, p, dim, keepdim, dtype=dtype)
    return norm.masked_fill(zero.reshape(norm.shape), 0)


def _is_inexact(*tensors: Tensor) -> bool:
    return all(
        t.layout == torch.strided and not t.is_nested and (t.is_floating_point() or t.is_complex())
        for t in tensors
    )


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return safe_norm(x, ord, dim, keepdim, dtype) if _is_inexact(x) else NotImplemented


def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if ord != "fro" or isinstance(dim, int) or len(dim) != 2 or input.ndim < 2:
        return NotImplemented
    return vector_norm(input, 2, dim, keepdim, dtype=dtype)


def linalg_norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    axes = range(input.ndim) if dim is None else (dim,) if isinstance(dim, int) else dim
    if ord is None and (dim is None or len(axes) in (1, 2)):
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    if ord is not None and len(axes) == 2:
        return matrix_norm(input, ord, tuple(axes), keepdim, dtype=dtype)
    if ord is None or isinstance(ord, str) or len(axes) != 1:
        return NotImplemented
    return vector_norm(input, ord, dim, keepdim, dtype=dtype)


def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if p is None or (p == "fro" and (not isinstance(dim, Sequence) or len(dim) <= 2)):
        p = 2
    if isinstance(p, str) or out is not None:
        return NotImplemented
    return vector_norm(input, p, dim, keepdim, dtype=dtype)


def _norm_method(
    self: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return norm(self, p, dim, keepdim, dtype=dtype)


def normalize(
    input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    length = norm(input, p, dim, True, out)
    return NotImplemented if length is NotImplemented else input / length.clamp_min(eps)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    dtype = torch.result_type(x1, x2)
    if not dtype.is_floating_point or eps < 0:
        return NotImplemented

    def unit(x: Tensor) -> Tensor:
        x = x.to(dtype) if x.is_cpu else autocast_to_float32(x.to(dtype))
        length = safe_norm(x, 2, dim, keepdim=True)
        # The native op raises a short vector's length to eps out of autograd's sight.
        return x / (length + (eps - length.detach()).clamp_min(0))

    x1, x2 = torch.broadcast_tensors(x1, x2)
    return (unit(x1) * unit(x2)).sum(dim)


def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    if (
        not input.is_floating_point()
        or input.ndim < 2
        or not -input.ndim <= dim < input.ndim
        or p <= 0
        or maxnorm < 0
    ):
        return NotImplemented
    others = [axis for axis in range(input.ndim) if axis != dim % input.ndim]
    x = widen(input)
    result = x * shrinkage(safe_norm(x, p, others, keepdim=True), maxnorm)
    return result if input.is_cuda and autocast_to_float32(input) is not input else result.to(input.dtype)


def _renorm_(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    result = renorm(input.clone(), p, dim, maxnorm)
    return NotImplemented if result is NotImplemented else input.copy_(result)


def shrinkage(length: Tensor, limit: float) -> Tensor:
    """The factor by which torch brings a vector of this length within `limit`."""
    within = length <= limit
    return (limit / (length.masked_fill(within, 1) + 1e-7)).masked_fill(within, 1)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused kernel's backward takes the norm for a constant: its second derivative is silently wrong."""
    if v.dtype != g.dtype or v.device != g.device or not -1 <= dim < v.ndim:
        return NotImplemented
    wide = widen(v)
    # To this op, dim=-1 means the norm of the whole tensor.
    others = [axis for axis in range(v.ndim) if axis != dim]
    length = torch.linalg.vector_norm(wide, 2, others, keepdim=True) if others else wide.abs()
    return (wide * (g / length)).to(v.dtype)


RULES = [
    Rule([torch.linalg.vector_norm], builtin(vector_norm), "nan"),
    Rule([torch.linalg.matrix_norm], builtin(matrix_norm), "nan"),
    Rule([torch.linalg.norm], builtin(linalg_norm), "nan"),
    Rule([torch.norm], norm, "nan"),
    Rule([Tensor.norm], _norm_method, "nan"),
    Rule([F.normalize], normalize, "nan"),
    Rule([torch.cosine_similarity], builtin(cosine_similarity), "nan"),
    Rule([torch.renorm, Tensor.renorm], builtin(renorm), "nan"),
    Rule([Tensor.renorm_], builtin(_renorm_), "nan"),
    Rule([find("_weight_norm")], builtin(weight_norm), "missing"),
]
