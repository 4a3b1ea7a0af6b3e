"""Functions of each element, with JAX's slopes at kinks and ties."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from purepen._bridge.jax_to_torch.translations.table import Out, translates
from purepen._core.options import Function
from purepen._jax.jaxprs import Equation, is_inexact


def _of_operands(function: Callable[..., Tensor]) -> Function:
    return lambda out, *operands, **parameters: function(*operands)


def _abs(x: Tensor) -> Tensor:
    return x.abs() if x.is_complex() else torch.where(x >= 0, x, -x)


def _clamp(low: Tensor, x: Tensor, high: Tensor) -> Tensor:
    """JAX's `clamp`, under which no operand has a slope at a bound."""
    inside = torch.where((x == low) | (x == high), x.detach(), x)
    return torch.where(torch.maximum(x, low) > high, high, torch.where(x < low, low, inside))


def _pow(x: Tensor, y: Tensor) -> Tensor:
    """torch's second derivative of `x ** y` is NaN at zero for a tensor `y`, even one that is constant."""
    return x ** (y.item() if not y.ndim and not y.requires_grad else y)


_ON_ANY_NUMBERS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "neg", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "add_any": torch.add,
    "abs": _abs,
    "clamp": _clamp,
    "max": torch.maximum,
    "min": torch.minimum,
    "square": torch.square,
    "stop_gradient": Tensor.detach,
}
_SAME_NAME = (
    *("exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "div", "erf", "erfc", "lgamma", "digamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("real", "imag", "conj", "complex"),
)
_ON_INEXACT_NUMBERS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    "bessel_i0e": torch.special.i0e,
    "bessel_i1e": torch.special.i1e,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "ceil": lambda x: x.detach().ceil(),
    "erf_inv": torch.erfinv,
    "floor": lambda x: x.detach().floor(),
    "is_finite": torch.isfinite,
    "logistic": torch.sigmoid,
    "pow": _pow,
    "rem": torch.fmod,
    "sign": lambda x: torch.where(x.isnan(), x, x.sgn()).detach(),
}
for _table in (_ON_ANY_NUMBERS, _ON_INEXACT_NUMBERS):
    for _name, _function in _table.items():
        translates(_name, takes_integers=_table is _ON_ANY_NUMBERS)(_of_operands(_function))

ONE_SIDED: dict[str, Function] = {
    "max": _of_operands(lambda x, y: torch.where((x > y) | x.isnan(), x, y)),
    "min": _of_operands(lambda x, y: torch.where((x < y) | x.isnan(), x, y)),
    "abs": _of_operands(lambda x: x.abs() if x.is_complex() else torch.where(x > 0, x, -x)),
}
"""Ops for a custom rule's primal, not written to be differentiated at its kinks. If they all take the
same side, `relu` has slope 0 at zero, and `softplus`, which is smooth there, has all its derivatives."""


@translates("mul", takes_integers=True)
def mul(out: Out, x: Tensor, y: Tensor, **_: object) -> Tensor:
    return x.to(out.dtype) * y.to(out.dtype)


@translates("integer_pow")
def integer_pow(out: Out, x: Tensor, *, y: int) -> Tensor:
    return x**y


@translates("select_n", takes_integers=True)
def select_n(out: Out, which: Tensor, *cases: Tensor) -> Tensor:
    if which.dtype == torch.bool:
        return torch.where(which, cases[-1], cases[0])
    numbered = list(enumerate(cases))[1:]
    return functools.reduce(
        lambda rest, case: torch.where(which == case[0], case[1], rest), numbered, cases[0]
    )


def _cannot_saturate(equation: Equation) -> bool:
    """A float outside an integer type's range becomes its nearest end in JAX, and wraps round in torch."""
    return not (is_inexact(equation.invars[0]) and np.issubdtype(equation.outvars[0].aval.dtype, np.integer))


@translates("convert_element_type", takes_integers=True, covers=_cannot_saturate)
def convert_element_type(out: Out, x: Tensor, **_: object) -> Tensor:
    drops_imaginary_part = x.is_complex() and not out.dtype.is_complex and out.dtype != torch.bool
    return (x.real if drops_imaginary_part else x).to(out.dtype)


@translates("copy", "name", "reduce_precision", "sharding_constraint")
def unchanged(out: Out, x: Tensor, **_: object) -> Tensor:
    return x


@translates("device_put", "optimization_barrier")
def all_unchanged(out: Out, *operands: Tensor, **_: object) -> tuple[Tensor, ...]:
    return operands
