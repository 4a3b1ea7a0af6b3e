"""`second_derivative="difference"`: the step of the central difference, and its warning.

With `g` the scores' input gradient and `v` its cotangent, the parameter gradient of `<v, g>` is the
derivative along `v` of the scores' parameter gradient. Two first derivatives, at `x ± ε v`, stand in for it.
"""

from purepen._core.arrays import Array, Arrays
from purepen._core.errors import warn

_STEP = 0.5
"""Times the cube root of the rounding error, which balances rounding against curvature. For data of unit
scale that is 0.0025 in float32 and 0.1 in bfloat16."""


def shifts(xp: Arrays, x: list[Array], v: list[Array], epsilon: float) -> tuple[list[Array], Array]:
    """`ε v`, and `1 / (2 ε)`. No sample moves further than the step, in root mean square."""
    ratios = [
        (_largest(xp, xp.widen(xp.constant(direction))) / _step(xp, xp.widen(xp.constant(leaf)), epsilon))[
            None
        ]
        for leaf, direction in zip(x, v, strict=True)
    ]
    inverse = xp.amax(xp.concatenate(ratios))
    inverse = xp.where(inverse == 0, 1.0, inverse)
    return [xp.widen(direction) / inverse for direction in v], inverse / 2


def _largest(xp: Arrays, direction: Array) -> Array:
    return xp.sqrt(xp.amax((direction.reshape((direction.shape[0], -1)) ** 2).mean(1)))


def _step(xp: Arrays, x: Array, epsilon: float) -> Array:
    """Curvature goes by the data's spread, and rounding by its size."""
    size, spread = xp.sqrt((x**2).mean()), xp.sqrt(((x - x.mean()) ** 2).mean())
    size = xp.where(size == 0, 1.0, size)
    spread = xp.where(spread > 1e-4 * size, spread, size)
    return _STEP * spread * (epsilon * size / spread) ** (1 / 3)


def warn_of_kink(op: str) -> None:
    warn(
        f'second_derivative="difference" needs a smooth critic, but this one has a kink in {op}. Each unit '
        "that the step carries across it adds an error, which can be as large as the gradient. The value is "
        'exact. Use a smooth op such as SiLU or GELU, or second_derivative="exact".'
    )
