"""Where each kind evaluates the critic."""

from purepen._core import random
from purepen._core.arrays import Array, Arrays
from purepen._core.evaluation import Batch, Place, Scalars
from purepen._core.kinds import Kind


def points(xp: Arrays, kind: Kind | None, place: Place, batch: Batch, scalars: Scalars) -> list[Array]:
    if place == "between":
        return [
            xp.lerp(xp.cast(fake, real.dtype), real, alpha)
            for real, fake, alpha in zip(batch.x, batch.toward, batch.alpha, strict=True)
        ]
    if place == "near-real":
        assert kind is not None
        steps = _noise(xp, place, batch, scalars, normal=False)
        return [
            xp.cast(x + alpha * (kind.noise_scale * spread) * step, x.dtype)
            for x, alpha, spread, step in zip(batch.x, batch.alpha, scalars.spreads, steps, strict=True)
        ]
    return batch.x


def shifted(
    xp: Arrays, x: list[Array], scale: float, place: Place, batch: Batch, scalars: Scalars
) -> list[Array]:
    """The second point of a finite difference. Masking its direction masks the gradient that it probes."""
    steps = masked(xp, batch.noise or _noise(xp, place, batch, scalars, normal=True), batch)
    return [xp.cast(leaf + scale * xp.widen(step), leaf.dtype) for leaf, step in zip(x, steps, strict=True)]


def masked(xp: Arrays, arrays: list[Array], batch: Batch) -> list[Array]:
    if not batch.masks:
        return arrays
    return [array * xp.cast(mask, array.dtype) for array, mask in zip(arrays, batch.masks, strict=True)]


def _noise(xp: Arrays, place: Place, batch: Batch, scalars: Scalars, *, normal: bool) -> list[Array]:
    side = int(place == "fake")
    return [
        random.noise(xp, scalars.seed, 2 * index + side, batch.rows, leaf, normal=normal)
        for index, leaf in enumerate(batch.x)
    ]
