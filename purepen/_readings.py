"""What one visit to the critic yields for each sample: its scores, its gradient's norm and its term."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from purepen import _points, _random
from purepen._arrays import Array, Arrays
from purepen._calling import Scores, each
from purepen._kinds import Kind
from purepen._plan import Plan, Shared, Site, Visit

Seeds = Callable[[Array], Array]
"""From an array of scores, the weights with which they are summed."""

_FLOOR = 1e-37


class Critic(Protocol):
    """A backend's view of the user's critic at one visit."""

    def scores(self, x: list[Array], arrays: list[Array]) -> Scores: ...

    def score_pair(self, x: list[Array], other: list[Array], arrays: list[Array]) -> tuple[Scores, Scores]:
        """The scores at two points, with the same state and randomness."""

    def gradients(
        self, x: list[Array], arrays: list[Array], seeds: Seeds | None
    ) -> tuple[Scores, list[Array]]:
        """The scores, and the gradient of each sample's summed scores."""


class Reading(NamedTuple):
    scores: Scores | None = None
    terms: Array | None = None
    norms: Array | None = None
    gradients: list[Array] | None = None


def read(xp: Arrays, critic: Critic, plan: Plan, visit: Visit, site: Site, shared: Shared) -> Reading:
    x = _points.points(xp, plan, visit, site, shared)
    kind = plan.kind
    if kind is None or not visit.penalised:
        return Reading(critic.scores(x, site.arrays))
    if plan.goal == "path-length":
        return _read_path_lengths(xp, critic, site, shared)

    samples = x[0].shape[0] // plan.pack
    if kind.term == "difference":
        other = _points.shifted(xp, x, kind.noise_scale, visit, site, shared)
        scores, moved = critic.score_pair(x, other, site.arrays)
        change = _totals(xp, each(moved), samples) - _totals(xp, each(scores), samples)
        squares = (change / kind.noise_scale) ** 2
    else:
        scores, gradients = critic.gradients(x, site.arrays, None)
        if site.masks:
            gradients = [g * xp.cast(mask, g.dtype) for g, mask in zip(gradients, site.masks, strict=True)]
        if plan.goal == "input-gradients":
            flags = _nan_flags(xp, x, scores, samples)
            return Reading(gradients=[_scale_samples(xp, g, flags) for g in gradients])
        squares = add_up([_sum_of_squares(xp, g, kind, samples) for g in gradients])
    squares = _scale_samples(xp, squares, _nan_flags(xp, x, scores, samples))
    if kind.eps:
        squares = squares + kind.eps
    terms = mean_per_sample(_term(xp, kind, squares), samples)
    if plan.goal != "critic-loss":
        return Reading(terms=terms)
    return Reading(scores, terms, xp.sqrt(xp.constant(squares)))


def _term(xp: Arrays, kind: Kind, squares: Array) -> Array:
    if kind.target == 0 and kind.power % 2 == 0:
        return squares if kind.power == 2 else squares ** (int(kind.power) // 2)
    # Beside a target, a floor under the squares is lost in rounding, and is cheaper than the mask.
    excess = (
        xp.sqrt(squares.clip(_FLOOR)) - kind.target
        if kind.target > 1e-2
        else _root(xp, squares) - kind.target
    )
    if kind.term == "one-sided":
        excess = xp.relu(excess)
    elif kind.power % 2:
        excess = xp.relu(excess) + xp.relu(-excess)  # abs, with one slope at zero in both frameworks
    return excess ** (int(kind.power) if kind.power % 1 == 0 else kind.power)


def _root(xp: Arrays, squares: Array) -> Array:
    """The square root, masked at its input so that its gradient at zero is zero rather than NaN."""
    zero = squares == 0
    return xp.where(zero, 0.0, xp.sqrt(xp.where(zero, 1.0, squares)))


def _sum_of_squares(xp: Arrays, gradient: Array, kind: Kind, samples: int) -> Array:
    if kind.axes is None:
        return xp.sum_of_squares(_rows(xp.widen(gradient), samples))
    squares = (xp.widen(gradient) ** 2).sum(kind.axes)
    return squares.reshape((samples, kind.pack, *squares.shape[1:])).sum(1)


def _nan_flags(xp: Arrays, x: list[Array], scores: Scores, samples: int) -> Array:
    """NaN for each sample with a NaN in its data or scores, else 1. A ReLU's gradient would hide it."""
    return _totals(xp, [xp.constant(array) for array in (*x, *each(scores))], samples).clip(1, 1)


def _totals(xp: Arrays, arrays: list[Array], samples: int) -> Array:
    return add_up([_rows(xp.widen(array), samples).sum(1) for array in arrays])


def _rows(array: Array, samples: int) -> Array:
    return array if array.ndim == 2 and array.shape[0] == samples else array.reshape((samples, -1))


def _scale_samples(xp: Arrays, array: Array, factors: Array) -> Array:
    factors = xp.cast(factors, array.dtype)
    if array.shape == factors.shape:
        return array * factors
    return (array.reshape((factors.shape[0], -1)) * factors[:, None]).reshape(array.shape)


def _read_path_lengths(xp: Arrays, generator: Critic, site: Site, shared: Shared) -> Reading:
    """StyleGAN2's lengths: the root of the mean over layers of the squared norm of `J^T noise`."""

    def seeds(images: Array) -> Array:
        if site.noise is None:
            noise = _random.noise(xp, shared.seed, 0, site.rows, images, normal=True)
        elif (noise := site.noise).shape != images.shape:
            raise ValueError(
                f"noise must have the shape of the generator's output, {tuple(images.shape)}; got "
                f"{tuple(noise.shape)}. Leave it out to have it drawn."
            )
        return xp.cast(noise / math.sqrt(math.prod(images.shape[2:])), images.dtype)

    samples = site.x[0].shape[0]
    images, gradients = generator.gradients(site.x, site.arrays, seeds)
    by_layer = [(xp.widen(g) ** 2).sum(-1) if g.ndim > 1 else xp.widen(g) ** 2 for g in gradients]
    squares = add_up([mean_per_sample(layers, samples) for layers in by_layer])
    return Reading(terms=_root(xp, _scale_samples(xp, squares, _nan_flags(xp, site.x, images, samples))))


def mean_per_sample(array: Array, samples: int) -> Array:
    return array if array.shape == (samples,) else array.reshape((samples, -1)).mean(1)


def add_up(arrays: list[Array]) -> Array:
    return sum(arrays[1:], arrays[0])
