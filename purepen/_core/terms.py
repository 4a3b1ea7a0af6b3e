"""From a sample's gradient to its squared norm, and from that to its term of the penalty."""

from purepen._core.arrays import Array, Arrays
from purepen._core.evaluation import Scores, each
from purepen._core.kinds import Kind

_FLOOR = 1e-37


def squared_norms(xp: Arrays, kind: Kind, gradients: list[Array]) -> Array:
    return add_up([_sum_of_squares(xp, kind, xp.widen(gradient)) for gradient in gradients])


def _sum_of_squares(xp: Arrays, kind: Kind, gradient: Array) -> Array:
    samples = gradient.shape[0] // kind.pack
    if kind.axes is None:
        return xp.sum_of_squares(_rows(gradient, samples))
    squares = (gradient**2).sum(kind.axes)
    return squares.reshape((samples, kind.pack, *squares.shape[1:])).sum(1)


def term(xp: Arrays, kind: Kind, squares: Array) -> Array:
    if kind.target == 0 and kind.power % 2 == 0:
        return squares if kind.power == 2 else squares ** (int(kind.power) // 2)
    # Beside a target, a floor under the squares is lost in rounding, and is cheaper than `root`'s mask.
    norms = xp.sqrt(squares.clip(_FLOOR)) if kind.target > 1e-2 else root(xp, squares)
    excess = norms - kind.target
    if kind.term == "one-sided":
        excess = xp.relu(excess)
    elif kind.power % 2:
        excess = xp.relu(excess) + xp.relu(-excess)  # abs, with one slope at zero in both frameworks
    return excess ** (int(kind.power) if kind.power % 1 == 0 else kind.power)


def root(xp: Arrays, squares: Array) -> Array:
    """The square root, masked at its input so that its gradient at zero is zero rather than NaN."""
    zero = squares == 0
    return xp.where(zero, 0.0, xp.sqrt(xp.where(zero, 1.0, squares)))


def showing_nan(xp: Arrays, array: Array, x: list[Array], scores: Scores, samples: int) -> Array:
    """`array`, but NaN for each sample with a NaN in its data or scores, which a ReLU's gradient hides."""
    sums = totals(xp, [xp.constant(part) for part in (*x, *each(scores))], samples)
    one_or_nan = xp.cast(sums.clip(1, 1), array.dtype)
    if array.shape == one_or_nan.shape:
        return array * one_or_nan
    return (array.reshape((samples, -1)) * one_or_nan[:, None]).reshape(array.shape)


def totals(xp: Arrays, arrays: list[Array], samples: int) -> Array:
    """The sum of each sample's numbers."""
    return add_up([_total(xp.widen(array), samples) for array in arrays])


def _total(array: Array, samples: int) -> Array:
    return array if array.shape == (samples,) else _rows(array, samples).sum(1)


def mean_per_sample(array: Array, samples: int) -> Array:
    return array if array.shape == (samples,) else array.reshape((samples, -1)).mean(1)


def add_up(arrays: list[Array]) -> Array:
    return sum(arrays[1:], arrays[0])


def _rows(array: Array, samples: int) -> Array:
    return array if array.ndim == 2 and array.shape[0] == samples else array.reshape((samples, -1))
