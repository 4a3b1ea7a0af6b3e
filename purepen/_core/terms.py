"""The squared norm of a sample's gradient, and its term of the penalty."""

from purepen._core.arrays import Array, Arrays
from purepen._core.evaluation import Scores, each
from purepen._core.kinds import Kind
from purepen._core.samples import Samples, rows_of

_FLOOR = 1e-37


def squared_norms(xp: Arrays, kind: Kind, gradients: list[Array], samples: Samples) -> Array:
    def of_rows(gradient: Array) -> Array:
        if kind.axes is not None:
            return (gradient**2).sum(kind.axes)
        return xp.sum_of_squares(gradient if gradient.ndim > 1 else gradient[:, None])

    return samples.summed(add_up([of_rows(xp.widen(gradient)) for gradient in gradients]))


def squared_slopes(xp: Arrays, kind: Kind, before: Scores, after: Scores, samples: Samples) -> Array:
    """What stands for the squared norms in a finite difference."""
    pairs = zip(each(before), each(after), strict=True)
    slopes = [(xp.widen(new) - xp.widen(old)) / kind.noise_scale for old, new in pairs]
    if not kind.per_score:
        return totals(xp, slopes, samples) ** 2
    counts = totals(xp, [xp.zeros_like(slope) + 1 for slope in slopes], samples)
    return totals(xp, [slope**2 for slope in slopes], samples) / counts


def term(xp: Arrays, kind: Kind, squares: Array) -> Array:
    """Each sample's term. In compiled code an annealed number is a 0-d array, with no value to branch on."""
    knows_target, knows_power = not xp.is_own(kind.target), not xp.is_own(kind.power)
    if knows_target and knows_power and kind.target == 0 and kind.power % 2 == 0:
        return squares if kind.power == 2 else squares ** (int(kind.power) // 2)
    # Beside a target, a floor under the squares is lost in rounding, and is cheaper than `root`'s mask.
    norms = xp.sqrt(squares.clip(_FLOOR)) if knows_target and kind.target > 1e-2 else root(xp, squares)
    excess = norms - kind.target
    if kind.term == "one-sided":
        excess = xp.relu(excess)
    elif not knows_power or kind.power % 2:
        excess = xp.relu(excess) + xp.relu(-excess)  # abs, with one slope at zero in both frameworks
    return excess ** (int(kind.power) if knows_power and kind.power % 1 == 0 else kind.power)


def root(xp: Arrays, squares: Array) -> Array:
    """The square root, masked at its input so that its gradient at zero is zero rather than NaN."""
    zero = squares == 0
    return xp.where(zero, 0.0, xp.sqrt(xp.where(zero, 1.0, squares)))


def one_or_nan(xp: Arrays, x: list[Array], scores: Scores, samples: Samples) -> Array:
    """NaN for each sample with a NaN in its data or scores, which a ReLU's gradient hides."""
    flags = totals(xp, [xp.constant(part) for part in (*x, *each(scores))], samples).clip(1, 1)
    return flags if samples.segments is None else flags * samples.segments.one


def flagged(
    xp: Arrays, gradients: list[Array], x: list[Array], scores: Scores, samples: Samples
) -> list[Array]:
    """Each sample's gradient, times `one_or_nan`. Arrays that share no batch axis count as one sample."""
    parts, rows = [*x, *each(scores)], rows_of(x)
    if all(leaf.shape[:1] == (rows,) for leaf in x) and all(
        array.shape[:1] in ((rows,), (samples.size,)) for array in each(scores)
    ):
        flags = one_or_nan(xp, x, scores, samples)
        return [scaled(gradient, flags, samples) for gradient in gradients]
    flag = add_up([xp.widen(xp.constant(part)).sum() for part in parts]).clip(1, 1)
    return [gradient * xp.cast(flag, gradient.dtype) for gradient in gradients]


def scaled(array: Array, factors: Array, samples: Samples) -> Array:
    """Each sample's part of `array`, times its own factor."""
    return array * (
        factors
        if array.shape == factors.shape and array.dtype == factors.dtype
        else samples.spread(factors, array)
    )


def totals(xp: Arrays, arrays: list[Array], samples: Samples) -> Array:
    """The sum of each sample's numbers."""
    return add_up([samples.totals(xp.widen(array)) for array in arrays])


def add_up(arrays: list[Array]) -> Array:
    return sum(arrays[1:], arrays[0])
