"""`second_derivative="difference"`: the step of the central difference, and its warning.

With `g` the scores' input gradient and `v` its cotangent, the parameter gradient of `<v, g>` is the
derivative along `v` of the scores' parameter gradient. Two first derivatives, at `x ± ε v`, stand in for it.
"""

from collections.abc import Callable

from purepen._core.arrays import Array, Arrays
from purepen._core.errors import warn

# Rounding and curvature balance near the cube root of the rounding error. These are multiples of that root.
_TRIAL = 0.5
"""The trial step, for data of unit scale: 0.0025 in float32 and 0.1 in bfloat16."""
_CHANGE = 1.5
"""How much a step should change `g`, relative to its size..."""
_MOST_CHANGE, _MOST_GROWTH = 0.08, 4.0
"""...but no more than this; and how many times longer a trial may make the step."""


def shifted(
    xp: Arrays,
    x: list[Array],
    g: list[Array],
    v: list[Array],
    gradient_at: Callable[[list[Array]], list[Array]],
    epsilon: float,
) -> tuple[list[Array], list[Array], Array]:
    """`x + ε v`, `x - ε v` and `1 / (2 ε)`.

    The data's scale gives a trial step, which is then corrected by how far it moved `g`. A pretrained
    network bends a hundred times more sharply along its own gradient than a new one does.
    """

    def size(arrays: list[Array]) -> list[Array]:
        return [_largest(xp, xp.widen(xp.constant(array))) for array in arrays]

    def greatest(numbers: list[Array]) -> Array:
        return xp.amax(xp.concatenate([number[None] for number in numbers]))

    def point(inverse: Array) -> list[Array]:
        return [xp.cast(leaf + xp.widen(way) / inverse, leaf.dtype) for leaf, way in zip(x, v, strict=True)]

    steps = [_trial_step(xp, xp.widen(xp.constant(leaf)), epsilon) for leaf in x]
    inverse = greatest([length / step for length, step in zip(size(v), steps, strict=True)])
    inverse = xp.where(inverse == 0, 1.0, inverse)

    wanted = greatest(size(g)) * min(_CHANGE * epsilon ** (1 / 3), _MOST_CHANGE)
    # Half precision's first trial can go so far that the change no longer grows with the step.
    for _ in range(2 if epsilon > 1e-5 else 1):
        moved = gradient_at(point(inverse))
        change = greatest(size([xp.widen(new) - old for new, old in zip(moved, g, strict=True)]))
        excess = xp.where(wanted == 0, 1.0, change / xp.where(wanted == 0, 1.0, wanted))
        inverse = inverse * excess.clip(1 / _MOST_GROWTH)
    return point(inverse), point(-inverse), inverse / 2


def _largest(xp: Arrays, direction: Array) -> Array:
    """Of the samples' root mean squares."""
    return xp.sqrt(xp.amax((direction.reshape((direction.shape[0], -1)) ** 2).mean(1)))


def _trial_step(xp: Arrays, x: Array, epsilon: float) -> Array:
    """Curvature goes by the data's spread, and rounding by its size."""
    size, spread = xp.sqrt((x**2).mean()), xp.sqrt(((x - x.mean()) ** 2).mean())
    size = xp.where(size == 0, 1.0, size)
    spread = xp.where(spread > 1e-4 * size, spread, size)
    return _TRIAL * spread * (epsilon * size / spread) ** (1 / 3)


def warn_of_kink(op: str) -> None:
    warn(
        f'second_derivative="difference" needs a smooth critic, but this one has a kink in {op}. Each unit '
        "that the step carries across it adds an error, which can be as large as the gradient. The value is "
        'exact. Use a smooth op such as SiLU or GELU, or second_derivative="exact".'
    )
