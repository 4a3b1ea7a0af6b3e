"""Whether compiled code gives what its graph gives, but for rounding."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument
from purepen._torch.compiled.causes import Uncompilable

_ALLOWED = 1e-2
"""The relative error allowed. Another order of summation moves a few activations across their kinks."""


def compare(found: Sequence[Argument], expected: Callable[[float], Sequence[Argument]], eps: float) -> bool:
    """Raise, or say whether it could tell. `expected` takes a relative error for the weights.

    A larger error must be one that a step of `eps` explains. One sign or the other crosses the same kinks.
    """
    exact = _wide(expected(0))
    error = _distance(_wide(found), exact)
    if error > _ALLOWED and not any(error < 3 * _distance(_wide(expected(e)), exact) for e in (eps, -eps)):
        raise Uncompilable(f"Inductor's code for it is {error:.0%} off, which rounding does not explain")
    return bool(exact[0].isfinite().all())


def nudged(weight: Tensor, step: float) -> Tensor:
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return weight.detach().addcmul(weight.detach(), noise.to(weight), value=step)


def _wide(results: Sequence[Argument]) -> list[Tensor]:
    return [t.cpu().to(torch.promote_types(t.dtype, torch.float64)) for t in filter(xp.is_inexact, results)]


def _distance(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error, over the numbers that should be finite. A NaN among those is infinite."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return math.inf
    errors = torch.stack([(a - b)[b.isfinite()].norm() for a, b in zip(found, expected, strict=True)])
    sizes = torch.stack([b[b.isfinite()].norm() for b in expected])
    # A result far below the others may be zero but for rounding, as a bias's gradient before a norm is.
    return float((errors / sizes.clamp(1e-2 * sizes.max() + 1e-30)).nan_to_num(math.inf, math.inf).max())
