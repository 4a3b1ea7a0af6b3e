"""Turn a request into a job: the places where the critic is evaluated, and the arrays each one needs."""

from typing import Any, Literal, NamedTuple

from purepen import _data, _random
from purepen._arrays import Array, Arrays
from purepen._calling import Caller
from purepen._data import Data
from purepen._frameworks import is_array
from purepen._kinds import Kind
from purepen._request import Goal, Loss, Request

Place = Literal["real", "fake", "between", "near-real"]


class Visit(NamedTuple):
    """One evaluation of the critic. It serves the loss, the penalty, or both."""

    place: Place
    scored: bool
    penalised: bool
    samples: int


class Plan(NamedTuple):
    """Everything about a job that is not an array. Hashable, so that it can key compiled code."""

    goal: Goal
    kind: Kind | None
    loss: Loss | None
    reduction: str
    pack: int
    visits: tuple[Visit, ...]


class Site(NamedTuple):
    """The arrays of one visit. All are per-sample, so a chunk or a `vmap` may slice them alike."""

    x: list[Array]
    toward: list[Array]
    alpha: list[Array]
    masks: list[Array]
    arrays: list[Array]
    rows: Array | None
    noise: Array | None


class Shared(NamedTuple):
    """The scalars that all samples share."""

    weight: Any
    seed: Array | None
    spreads: list[Array]
    running_mean: Any
    decay: Any


class Job(NamedTuple):
    plan: Plan
    callers: list[Caller]
    sites: list[Site]
    shared: Shared


def make_job(xp: Arrays, request: Request, device: Any) -> Job:
    """`device` is that of the parameters, or None."""
    kind: Kind | None = request.kind
    pack = kind.pack if kind else 1
    penalised = _penalised_places(kind)
    scored: tuple[Place, ...] = ("real", "fake") if request.loss is not None else ()
    places = tuple(dict.fromkeys(scored + penalised))
    real, fake = _checked_inputs(xp, request, places, device, pack)
    like = real.leaves[0]

    mixes = "between" in places or "near-real" in places
    noisy = "near-real" in places or (kind is not None and kind.term == "difference")
    noisy = noisy or (request.goal == "path-length" and request.noise is None)
    alpha = _data.checked_alpha(xp, request.alpha, real, pack) if mixes and request.alpha is not None else []
    seed = _random.seed_of(xp, request.key, like) if noisy else None
    if mixes and not alpha:
        drawn = _draw_alpha(xp, request.key, seed, real.rows // pack, like)
        alpha = [_data.spread_over_rows(xp, drawn, leaf, pack) for leaf in real.leaves]

    visits, callers, sites = [], [], []
    for place in places:
        data = fake if place == "fake" else real
        name = "fake_args" if place == "fake" and request.fake_args is not None else "args"
        arguments, arrays = _data.checked_arguments(
            xp, name, getattr(request, name), request.kwargs, data, pack
        )
        masked = place in penalised and request.mask is not None
        visits.append(Visit(place, place in scored, place in penalised, data.rows // pack))
        callers.append(Caller(data.structure, arguments, request.score, pack))
        sites.append(
            Site(
                x=data.leaves,
                toward=fake.leaves if place == "between" else [],
                alpha=alpha if place in ("between", "near-real") else [],
                masks=_data.checked_masks(xp, request.mask, data) if masked else [],
                arrays=arrays,
                rows=xp.count(data.rows, like) if noisy else None,
                noise=None if request.noise is None else _checked_noise(xp, request.noise, like),
            )
        )
    shared = Shared(
        weight=_scalar(xp, "weight", request.weight, like),
        seed=seed,
        spreads=[_spread(xp, leaf, request.detach) for leaf in real.leaves if "near-real" in places],
        running_mean=_scalar(xp, "running_mean", request.running_mean, like, constant=True),
        decay=_scalar(xp, "decay", request.decay, like, constant=True),
    )
    plan = Plan(request.goal, kind, request.loss, request.reduction, pack, tuple(visits))
    return Job(plan, callers, sites, shared)


def _penalised_places(kind: Kind | None) -> tuple[Place, ...]:
    if kind is None:
        return ()
    return ("real", "fake") if kind.points == "both" else (kind.points,)


def _checked_inputs(
    xp: Arrays, request: Request, places: tuple[Place, ...], device: Any, pack: int
) -> tuple[Data, Data]:
    """`real` and `fake`; where only one of them is needed, it stands for both."""

    def checked(name: str, tree: Any) -> Data:
        data = _data.checked_data(xp, name, tree, device, pack)
        if request.kind is not None and request.kind.axes is not None:
            _check_axes(request.kind.axes, data)
        return data._replace(leaves=[xp.constant(leaf) for leaf in data.leaves]) if request.detach else data

    if "fake" not in places and "between" not in places:
        real = checked(request.data_name, request.real)
        return real, real
    if request.fake is None:
        raise ValueError(
            "fake is needed, since this kind or loss evaluates the critic on or towards generated samples; "
            'got None. Pass it after real, or choose a kind that needs none, such as "r1".'
        )
    if places == ("fake",):
        fake = checked("fake", request.fake)
        return fake, fake
    real, fake = checked("real", request.real), checked("fake", request.fake)
    paired = "between" in places or request.loss == "relativistic" or request.reduction == "none"
    return real, _data.matched(xp, real, fake, paired=paired)


def _check_axes(axes: Any, data: Data) -> None:
    others = set()
    for leaf in data.leaves:
        inside = {axis % leaf.ndim for axis in axes if -leaf.ndim < axis < leaf.ndim}
        if len(inside) != len(axes):
            raise ValueError(
                f"Kind's axes must be distinct axes of {data.name}, other than the batch; got {axes} for "
                f"shape {tuple(leaf.shape)}. axes=None covers them all."
            )
        others.add(tuple(size for axis, size in enumerate(leaf.shape) if axis not in inside))
    if len(others) > 1:
        raise ValueError(
            f"Kind's axes={axes} take one norm across the arrays of {data.name}, so their other axes must "
            f"match; got {sorted(others)}. Use axes=None."
        )


def _draw_alpha(xp: Arrays, key: Any, seed: Array | None, samples: int, like: Array) -> Array:
    if key is None and (alpha := xp.fresh_uniform(samples, like)) is not None:
        return alpha
    return _random.alpha(xp, _random.seed_of(xp, key, like) if seed is None else seed, samples, like)


def _spread(xp: Arrays, real: Array, detached: bool) -> Array:
    """Its derivative keeps the data, which the caller may change before asking for it."""
    if max(real.shape) == 1:
        raise ValueError(
            "real must hold at least two numbers for a kind that uses its standard deviation (dragan); got "
            f"shape {tuple(real.shape)}. Use a larger batch."
        )
    return xp.std(xp.widen(real if detached else xp.copy(real)))


def _checked_noise(xp: Arrays, noise: Any, like: Array) -> Array:
    if not is_array(noise) or noise.shape[:1] != like.shape[:1]:
        raise ValueError(
            f"noise must be an array shaped like the generator's output, with {like.shape[0]} rows; got "
            f"{getattr(noise, 'shape', type(noise).__name__)}. Leave it out to have it drawn."
        )
    return xp.constant(xp.convert("noise", noise, xp.device_of(like)))


def _scalar(xp: Arrays, name: str, value: Any, like: Array, *, constant: bool = False) -> Any:
    if value is None or isinstance(value, int | float):
        return value if value is None else float(value)
    if not is_array(value) or type(value).__module__ == "numpy":
        return float(value)
    array = xp.convert(name, value, xp.device_of(like))
    return xp.constant(array) if constant else array
