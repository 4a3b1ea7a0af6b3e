"""Make a `Report` of what the two backends found."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from purepen._core.report import Report, Row

Quantities = Mapping[str, np.ndarray]
"""The value, the input gradients and then each parameter's gradient, by name. One that is missing is zero."""


def report(
    by_torch: Quantities, by_jax: Quantities, *, cancelled: float, explain: Callable[[], Sequence[str]]
) -> Report:
    """`cancelled` is the size of what the penalty subtracts. `explain` is asked if the backends disagree.

    A quantity that is zero but for rounding is measured against the size of what cancelled in it.
    """
    names = list({**by_torch, **by_jax})
    largest = max((np.abs(by_jax[name]).max(initial=0) for name in names[2:] if name in by_jax), default=0)
    floors = [1e-7 * cancelled, 0] + [max(1e-7 * cancelled, 1e-6 * float(largest))] * len(names)
    rows = tuple(
        _row(name, by_torch.get(name), by_jax.get(name), floor)
        for name, floor in zip(names, floors, strict=False)
    )
    if all(row.ok for row in rows):
        return Report(rows)
    if any(math.isnan(row.torch) or math.isnan(row.jax) for row in rows):
        return Report(rows, ("A NaN cannot be compared. Look at the data and the parameters first.",))
    return Report(rows, tuple(explain()))


def _row(name: str, by_torch: np.ndarray | None, by_jax: np.ndarray | None, floor: float) -> Row:
    a, b = np.broadcast_arrays(*(0.0 if side is None else _real(side) for side in (by_torch, by_jax)))
    if not a.size:
        return Row(name, 0.0, (), 0.0, 0.0)
    with np.errstate(invalid="ignore"):
        difference = np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)
    index = np.unravel_index(difference.argmax(), a.shape)
    worst = float(difference[index])
    error = worst / max(np.abs(a).max(), np.abs(b).max(), floor) if 0 < worst < math.inf else worst
    return Row(name, float(error), tuple(map(int, index)), float(a[index]), float(b[index]))


def _real(array: np.ndarray) -> np.ndarray:
    return np.stack([array.real, array.imag], -1) if np.iscomplexobj(array) else array
