"""Reductions over axes and windows, running reductions, and sorts."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from purepen._bridge.jax_to_torch.translations.shapes import padded
from purepen._bridge.jax_to_torch.translations.table import Ints, Out, translates
from purepen._core.options import Function
from purepen._jax.jaxprs import Equation


def _over_axes(
    reduce: Callable[[Tensor, tuple[int, ...]], Tensor], out: Out, x: Tensor, *, axes: Ints, **_: object
) -> Tensor:
    """A reduction over `axes`. torch would take no axes to mean all of them."""
    return reduce(x, tuple(axes)).to(out.dtype) if axes else x


def _prod(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return functools.reduce(Tensor.prod, sorted(axes, reverse=True), x)


_OVER_AXES: dict[str, Function] = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "prod": _prod}
for _name, _reduce in _OVER_AXES.items():
    translates(f"reduce_{_name}", takes_integers=True)(functools.partial(_over_axes, _reduce))


def _is_within_one_device(equation: Equation) -> bool:
    return all(isinstance(axis, int) for axis in equation.params["axes"])


@translates("psum", covers=_is_within_one_device)
def psum(out: Out, x: Tensor, *, axes: Ints, **_: object) -> Tensor:
    """What `vmap` makes of a sum over its named axis."""
    return _over_axes(torch.sum, out, x, axes=axes)


def _over_windows(
    reduce: Callable[[Tensor], Tensor],
    neutral: float,
    out: Out,
    x: Tensor,
    *,
    window_dimensions: Ints,
    window_strides: Ints,
    padding: Sequence[tuple[int, int]],
    base_dilation: Ints,
    window_dilation: Ints,
) -> Tensor:
    """An axis at a time, from the last, so that the first of equal maxima gets the gradient, as in JAX."""
    if not math.prod(out.shape):
        return x.new_zeros(out.shape)
    x = padded(x, [(*ends, step - 1) for ends, step in zip(padding, base_dilation, strict=True)], neutral)
    for axis in reversed(range(x.ndim)):
        size, stride, step = window_dimensions[axis], window_strides[axis], window_dilation[axis]
        if size > 1 or stride > 1:
            x = reduce(x.unfold(axis, (size - 1) * step + 1, stride)[..., ::step])
    return x


translates("reduce_window_sum")(functools.partial(_over_windows, lambda x: x.sum(-1), 0))
translates("reduce_window_max")(functools.partial(_over_windows, lambda x: x.max(-1).values, -math.inf))
translates("reduce_window_min")(functools.partial(_over_windows, lambda x: x.min(-1).values, math.inf))


@translates("cumsum", takes_integers=True)
def cumsum(out: Out, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    return (
        x.flip(axis).cumsum(axis, dtype=out.dtype).flip(axis) if reverse else x.cumsum(axis, dtype=out.dtype)
    )


def _running(
    join: Callable[[Tensor, Tensor], Tensor], out: Out, x: Tensor, *, axis: int, reverse: bool
) -> Tensor:
    """A running reduction, by doubling: torch's own `logcumsumexp` has NaN for a second derivative."""
    x, size, step = x.flip(axis) if reverse else x, x.shape[axis], 1
    while step < size:
        joined = join(x.narrow(axis, 0, size - step), x.narrow(axis, step, size - step))
        x, step = torch.cat([x.narrow(axis, 0, step), joined], axis), 2 * step
    return x.flip(axis) if reverse else x


def _logaddexp(x: Tensor, y: Tensor) -> Tensor:
    return torch.stack([x, y]).logsumexp(0)


_RUNNING: dict[str, Function] = {
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
    "logsumexp": _logaddexp,
}
for _name, _join in _RUNNING.items():
    translates(f"cum{_name}")(functools.partial(_running, _join))


@translates("sort")
def sort(out: Out, *operands: Tensor, dimension: int, num_keys: int, **_: object) -> list[Tensor]:
    found = list(operands)
    for key in reversed(range(num_keys)):
        order = found[key].argsort(dim=dimension, stable=True)
        found = [operand.gather(dimension, order) for operand in found]
    return found


@translates("top_k")
def top_k(out: Out, x: Tensor, *, k: int, axis: int, **_: object) -> list[Tensor]:
    """The largest `k`, by a stable sort, since of equal elements JAX takes the first."""
    values, order = x.sort(dim=axis, descending=True, stable=True)
    return [values.narrow(axis, 0, k), order.narrow(axis, 0, k).int()]
