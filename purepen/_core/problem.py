"""Make the evaluations of the critic, and their arrays, from an objective and the caller's arguments."""

from typing import NamedTuple

from purepen._core import inputs, random
from purepen._core.arrays import Array, Arrays, Device, Tree
from purepen._core.errors import one_for_both
from purepen._core.evaluation import Batch, Evaluation, Place, Scalars
from purepen._core.frameworks import is_array
from purepen._core.inputs import Data
from purepen._core.objectives import Objective
from purepen._core.options import Key, Method, Options
from purepen._core.samples import Samples, checked_segments, rows_of


class Problem(NamedTuple):
    """All that an engine needs besides the critic. `chunk_size` is None unless it splits a batch."""

    objective: Objective
    evaluations: list[Evaluation]
    batches: list[Batch]
    scalars: Scalars
    method: Method
    chunk_size: int | None

    @property
    def data(self) -> Array:
        """An array of the data, for its dtype and device."""
        return self.batches[0].x[0]

    @property
    def samples(self) -> list[int]:
        pairs = zip(self.evaluations, self.batches, strict=True)
        return [evaluation.segments or rows_of(batch.x) // evaluation.pack for evaluation, batch in pairs]

    @property
    def is_split(self) -> bool:
        return self.evaluations[0].is_split

    def with_other_arrays(self) -> list["Problem"]:
        """Each evaluation whose per-sample arguments are not the first's, as a problem of its own."""
        first = set(map(id, self.batches[0].arrays))
        return [
            self._replace(evaluations=[evaluation], batches=[batch])
            for evaluation, batch in zip(self.evaluations, self.batches, strict=True)
            if not first.issuperset(map(id, batch.arrays))
        ]


def make_problem(xp: Arrays, objective: Objective, options: Options, device: Device) -> Problem:
    """`device` is that of the parameters, or None."""
    pack, penalised = objective.pack, objective.penalised
    places = tuple(dict.fromkeys(objective.scored + penalised))
    needs_batch = not objective.shows_gradients or options.method == "vmap" or bool(options.chunk_size)
    real, fake = _checked_data(xp, objective, options, places, device, needs_batch=needs_batch)
    like, segments = real.leaves[0], None
    if options.segments is not None:
        longest = max(real.leaves, key=lambda leaf: leaf.shape[:1])
        segments = checked_segments(xp, options.segments, real.name, longest)
    count = None if segments is None else segments.sizes.shape[0]
    splits = options.chunk_size and options.chunk_size < max(real.rows, fake.rows) // pack
    size = options.chunk_size if splits else None
    is_split = options.method == "vmap" or size is not None
    may_split = segments is None and (is_split or objective.reduction == "none")  # as per_sample_grads does

    mixes, alpha = "between" in places or "near-real" in places, []
    noises = {place: _noise(xp, objective, options, fake if place == "fake" else real) for place in penalised}
    seed = (
        random.seed_of(xp, options.key, like) if objective.uses_noise and not all(noises.values()) else None
    )
    samples = Samples(xp, count or real.rows // pack, segments)
    if mixes and options.alpha is not None:
        alpha = inputs.checked_alpha(xp, options.alpha, real, samples)
    elif mixes:
        drawn = _draw_alpha(xp, options.key, seed, samples.size, like)
        alpha = [samples.spread(drawn, leaf) for leaf in real.leaves]

    evaluations, batches, checked = [], [], {}
    for place in places:
        data, given = fake if place == "fake" else real, options.arguments(of_fake=place == "fake")
        if (source := (given.options, data.rows)) not in checked:
            split = Samples(xp, count or data.rows // pack, segments) if may_split else None
            checked[source] = inputs.checked_arguments(xp, given, data, split, detach=options.detach_args)
        arguments, arrays = checked[source]
        masked, keeps = place in penalised and options.mask is not None, place in objective.kept
        evaluations.append(
            Evaluation(
                place, data.structure, arguments, options.score, pack, count, keeps, is_split, needs_batch
            )
        )
        batches.append(
            Batch(
                x=data.leaves,
                toward=fake.leaves if place == "between" else [],
                alpha=alpha if place in ("between", "near-real") else [],
                masks=inputs.checked_masks(xp, options.mask, data) if masked else [],
                arrays=arrays,
                rows=None if seed is None else xp.count(data.rows, like),
                noise=noises.get(place, []),
                segments=segments,
            )
        )
    scalars = Scalars(
        weight=_scalar(xp, "weight", options.weight, like),
        seed=seed,
        spreads=[_spread(xp, leaf, detached=options.detach) for leaf in real.leaves if "near-real" in places],
        constants=[_scalar(xp, name, value, like) for name, value in options.constants.items()],
    )
    return Problem(objective, evaluations, batches, scalars, options.method, size)


def _checked_data(
    xp: Arrays,
    objective: Objective,
    options: Options,
    places: tuple[Place, ...],
    device: Device,
    *,
    needs_batch: bool,
) -> tuple[Data, Data]:
    """`real` and `fake`; where only one of them is needed, it stands for both."""

    def checked(name: str, tree: Tree) -> Data:
        data = inputs.checked_data(
            xp, name, tree, device, objective.pack, detach=options.detach, needs_batch=needs_batch
        )
        if objective.kind is not None and objective.kind.axes is not None:
            _check_axes(objective.kind.axes, data)
        return data

    if options.segments is not None and objective.pack > 1:
        raise ValueError("segments and Kind's pack both say which rows make a sample. Give one of them.")
    if "fake" not in places and "between" not in places:
        real = checked(options.data_name, options.real)
        return real, real
    if options.fake is None:
        raise ValueError(
            "fake is needed, since this kind or loss evaluates the critic on or towards generated samples; "
            'got None. Pass it after real, or choose a kind that needs none, such as "r1".'
        )
    if places == ("fake",):
        fake = checked("fake", options.fake)
        return fake, fake
    real, fake = checked("real", options.real), checked("fake", options.fake)
    if options.segments is not None and real.rows != fake.rows:
        raise ValueError(
            f"real and fake share segments, so they need equally many rows; got {real.rows} and {fake.rows}. "
            'Penalise each in a call of its own, with kind="r1".'
        )
    return real, inputs.matched(xp, real, fake, paired=objective.pairs_samples)


def _check_axes(axes: Tree, data: Data) -> None:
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


def _draw_alpha(xp: Arrays, key: Key, seed: Array | None, samples: int, like: Array) -> Array:
    if key is None and (alpha := xp.fresh_uniform(samples, like)) is not None:
        return alpha
    return random.alpha(xp, random.seed_of(xp, key, like) if seed is None else seed, samples, like)


def _spread(xp: Arrays, real: Array, *, detached: bool) -> Array:
    """The standard deviation. Its graph holds a copy, as the caller may change `real` before `backward()`."""
    if max(real.shape) == 1:
        raise ValueError(
            "real must hold at least two numbers for a kind that uses its standard deviation (dragan); got "
            f"shape {tuple(real.shape)}. Use a larger batch."
        )
    return xp.std(xp.widen(real if detached else xp.copy(real)))


def _noise(xp: Arrays, objective: Objective, options: Options, data: Data) -> list[Array]:
    """The caller's, or the global generator's. Without any, it is hashed from a seed, which takes longer."""
    noise, kind = options.noise, objective.kind
    if noise is not None and "near-real" in objective.penalised:
        raise ValueError(
            "noise is standard normal, for approx-r1, but this kind (dragan) perturbs by uniform noise. "
            'Leave it out; or perturb real yourself, and pass kind=Kind(points="real").'
        )
    if kind is not None and kind.term == "difference":
        if noise is not None:
            if kind.points == "both" and len(xp.flatten(noise)[0]) == 2 * len(data.leaves):
                raise one_for_both("noise")
            return inputs.checked_noise(xp, noise, data)
        drawn = map(xp.fresh_normal, data.leaves) if options.key is None else ()
        return [array for array in drawn if array is not None]
    if noise is None or not objective.uses_noise:
        return []
    if not is_array(noise) or noise.shape[:1] != (data.rows,):
        raise ValueError(
            f"noise must be an array shaped like the generator's output, with {data.rows} rows; got "
            f"{getattr(noise, 'shape', type(noise).__name__)}. Leave it out to have it drawn."
        )
    return [xp.convert("noise", noise, xp.device_of(data.leaves[0]))]


def _scalar(xp: Arrays, name: str, value: float | Array, like: Array) -> float | Array:
    if isinstance(value, float) or not is_array(value) or type(value).__module__ == "numpy":
        return float(value)
    return xp.convert(name, value, xp.device_of(like))
