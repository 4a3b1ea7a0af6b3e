"""`second_derivative="difference"`: one kernel's second derivative, as a central difference of its first.

Say that a kernel has outputs `y` with cotangents `w`, and so gives its inputs `x` the gradients `g`. For a
cotangent `v` of `g`, those of `x` and `w` are the derivatives of `g` and of `y` along `v`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from purepen._core.arrays import Array, Arrays
from purepen._core.errors import UnsupportedCritic
from purepen._core.terms import add_up

_TRIALS, _MOST_GROWTH = 3, 1e3
"""How often the step may be corrected, and by what factor."""
_TOLERANCE = 0.005
"""How far two steps may disagree. Half precision is allowed the cube root of its rounding error."""


class Reading(NamedTuple):
    """The kernel's gradients and outputs at one point."""

    gradients: list[Array]
    outputs: list[Array]


def along(
    xp: Arrays,
    at: Callable[[list[Array]], Reading],
    x: list[Array],
    v: list[Array],
    own: Sequence[int],
    w: Sequence[Array],
    epsilon: float,
    name: str,
) -> list[Array]:
    """The derivatives along `v` of the gradients, then of the outputs. `own` numbers the gradients of `x`.

    They are refused, or NaN where the host cannot read them, unless half the step gives the same.
    """
    length = _norm(xp, v)
    unit = [xp.widen(part) / xp.where(length == 0, 1.0, length) for part in v]

    def moved(step: Array) -> list[Array]:
        found = at([xp.cast(xp.widen(a) + step * way, a.dtype) for a, way in zip(x, unit, strict=True)])
        return [xp.widen(array) for array in (*found.gradients, *found.outputs)]

    def minus(first: list[Array], second: list[Array], factor: Array = 1) -> list[Array]:
        return [(a - b) * factor for a, b in zip(first, second, strict=True)]

    start = at(x)
    count, here = len(start.gradients), [xp.widen(array) for array in (*start.gradients, *start.outputs)]

    # The step should change the gradient by much more than its rounding, and by much less than its size.
    least, most = min(2 * epsilon**0.5, 0.08), min(epsilon ** (1 / 3), 0.16)
    size, scale, unity = _norm(xp, here[:count]), _norm(xp, x), math.sqrt(sum(math.prod(a.shape) for a in x))
    step = xp.where(scale == 0, unity, scale) * epsilon ** (1 / 3)
    ahead = moved(step)
    for _ in range(_TRIALS):
        change = _norm(xp, minus(ahead[:count], here[:count])) / xp.where(size == 0, 1.0, size)
        change = xp.where(change == change, change, 1.0)  # the step left the kernel's domain
        factor = (change.clip(1.2 * least, 0.8 * most) / change.clip(least / _MOST_GROWTH)).clip(
            1 / _MOST_GROWTH
        )
        longest = scale.clip(unity) / 8
        if xp.is_known_to_hold((change <= most) & ((change >= least) | (step >= longest))):
            break
        step = xp.where(step * factor < longest, step * factor, longest)
        ahead = moved(step)

    whole = minus(ahead, moved(-step), 0.5)
    half = minus(moved(step / 2), moved(-step / 2))
    tolerance, is_off = max(_TOLERANCE, epsilon ** (1 / 3)), size != size
    for group in slice(count), slice(count, None):
        signal = _norm(xp, minus(ahead[group], here[group])).clip(least * _norm(xp, here[group]))
        is_off = is_off | ~(_norm(xp, minus(whole[group], half[group])) <= tolerance * signal)

    # Nor do the outputs' differences serve if the backward is not their derivative, as a reversal's is not.
    by_outputs = [change * xp.widen(weight) for change, weight in zip(whole[count:], w, strict=True)]
    by_inputs = [here[number] * way * step for number, way in zip(own, unit, strict=True)]
    first, second = (add_up([terms.sum() for terms in side]) for side in (by_outputs, by_inputs))
    noise = _norm(xp, by_outputs + by_inputs) + least * _norm(
        xp, minus([y * c for y, c in zip(here[count:], w, strict=True)], [0] * len(w))
    )
    is_off = is_off | (abs(first - second) > 4 * tolerance * (abs(first) + abs(second) + noise))

    is_off = is_off & (size + length == size + length)  # NaN from the data is not the step's fault
    if xp.is_known_to_hold(is_off):
        raise UnsupportedCritic(
            f'second_derivative="difference" found no step that gives the second derivative of {name} to 1%. '
            "It has a kink, noise or too little precision, or its backward is not its forward's derivative. "
            'Run it in float32, write it in ops that have a second derivative, or use kind="approx-r1".'
        )
    factor = xp.where(is_off, math.nan, length / step)
    like = (*start.gradients, *start.outputs)
    return [xp.cast(change * factor, array.dtype) for change, array in zip(whole, like, strict=True)]


def _norm(xp: Arrays, arrays: Sequence[Array]) -> Array:
    """The joint norm of the arrays, scaled first, since the squares of tiny gradients would vanish."""
    arrays = [abs(xp.widen(array)) for array in arrays if math.prod(array.shape)]
    largest = xp.concatenate([array.max()[None] for array in arrays]).max()
    largest = xp.where(largest == 0, 1.0, largest)
    return largest * xp.sqrt(add_up([((array / largest) ** 2).sum() for array in arrays]))
