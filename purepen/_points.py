"""Where each kind evaluates the critic."""

from purepen import _random
from purepen._arrays import Array, Arrays
from purepen._plan import Plan, Shared, Site, Visit


def points(xp: Arrays, plan: Plan, visit: Visit, site: Site, shared: Shared) -> list[Array]:
    if visit.place == "between":
        return [
            xp.lerp(xp.cast(fake, real.dtype), real, alpha)
            for real, fake, alpha in zip(site.x, site.toward, site.alpha, strict=True)
        ]
    if visit.place == "near-real":
        assert plan.kind is not None
        steps = _noise(xp, visit, site, shared, normal=False)
        return [
            xp.cast(x + alpha * (plan.kind.noise_scale * spread) * step, x.dtype)
            for x, alpha, spread, step in zip(site.x, site.alpha, shared.spreads, steps, strict=True)
        ]
    return site.x


def shifted(
    xp: Arrays, x: list[Array], scale: float, visit: Visit, site: Site, shared: Shared
) -> list[Array]:
    """The second point of a finite difference."""
    steps = _noise(xp, visit, site, shared, normal=True)
    if site.masks:  # masking the direction masks the gradient that it probes
        steps = [step * xp.cast(mask, step.dtype) for step, mask in zip(steps, site.masks, strict=True)]
    return [xp.cast(leaf + scale * step, leaf.dtype) for leaf, step in zip(x, steps, strict=True)]


def _noise(xp: Arrays, visit: Visit, site: Site, shared: Shared, *, normal: bool) -> list[Array]:
    side = int(visit.place == "fake")
    return [
        _random.noise(xp, shared.seed, 2 * index + side, site.rows, leaf, normal=normal)
        for index, leaf in enumerate(site.x)
    ]
