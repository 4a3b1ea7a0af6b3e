"""One objective for each public function: what it measures of each sample, and how it reduces that."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple, Self

from purepen._core import points, random, terms
from purepen._core.arrays import Array, Arrays, Tree
from purepen._core.evaluation import Batch, Critic, Output, Place, Scalars, Scores, each
from purepen._core.frameworks import describe, is_array
from purepen._core.kinds import Kind, check_choice
from purepen._core.losses import LOSSES
from purepen._core.options import Function, Reduction
from purepen._core.samples import Samples, Segments
from purepen._core.stats import Stats
from purepen._core.terms import add_up
from purepen._core.trees import Packed, packed


class PerSample(NamedTuple):
    """What one evaluation measured, batch axis first."""

    output: Output | None = None
    terms: Array | None = None
    norms: Array | None = None
    gradients: Packed | None = None
    segments: Segments | None = None


Results = Mapping[Place, PerSample]
_MOST_CHANNELS = 4


@dataclasses.dataclass(frozen=True)
class Objective:
    """What a public function computes. It holds no array, so that it can key compiled code."""

    kind: Kind | None
    reduction: Reduction = "mean"

    has_gradient: ClassVar[bool] = True
    advances_state: ClassVar[bool] = False
    """Whether its passes are a training step's own, which leave the critic a new state."""
    warns_of_batch_norm: ClassVar[bool] = True
    shows_gradients: ClassVar[bool] = False
    """Whether a function of the user's sees the input gradients."""

    def __post_init__(self) -> None:
        check_choice("reduction", self.reduction, ("mean", "none"))
        if self.reduction == "none" and self.kind is not None and self.kind.term == "max":
            raise ValueError(
                'reduction="none" and per_sample_grads need one value a sample, but this kind (max-gp) is '
                'the largest in the batch. kind="zero-gp" gives the values whose maximum it is.'
            )

    def measure(self, xp: Arrays, critic: Critic, place: Place, batch: Batch, scalars: Scalars) -> PerSample:
        raise NotImplementedError

    def reduce(self, xp: Arrays, results: Results, scalars: Scalars) -> tuple[Array, Tree]:
        """The value to differentiate, and what is returned beside it."""
        raise NotImplementedError

    def with_functions(self, wrap: Callable[[Function], Function]) -> Self:
        """A copy with `wrap` around each of the user's functions that `reduce` calls."""
        return self

    @property
    def functions(self) -> list[Function]:
        found: list[Function] = []
        self.with_functions(lambda function: found.append(function) or function)  # type: ignore[func-returns-value]
        return found

    @property
    def scored(self) -> tuple[Place, ...]:
        """The places at which the critic's output itself is differentiated."""
        return ()

    @property
    def has_loss(self) -> bool:
        """Whether an adversarial loss uses the scores at those places."""
        return False

    @property
    def kept(self) -> tuple[Place, ...]:
        """The places at which all of that output is needed, and not only the scores."""
        return ()

    @property
    def penalised(self) -> tuple[Place, ...]:
        if self.kind is None:
            return ()
        return ("real", "fake") if self.kind.points == "both" else (self.kind.points,)

    @property
    def pack(self) -> int:
        return self.kind.pack if self.kind else 1

    @property
    def takes_input_gradient(self) -> bool:
        return self.kind is not None and self.kind.term != "difference"

    @property
    def uses_noise(self) -> bool:
        return self.kind is not None and (self.kind.points == "near-real" or self.kind.term == "difference")

    @property
    def pairs_samples(self) -> bool:
        """Whether real and fake must have one shape."""
        return "between" in self.penalised or self.reduction == "none"

    @property
    def is_mean_of_samples(self) -> bool:
        """Whether each sample's share of the gradient can be had without the other samples."""
        return (self.kind is None or self.kind.term != "max") and not self.functions


class Penalty(Objective):
    def measure(self, xp: Arrays, critic: Critic, place: Place, batch: Batch, scalars: Scalars) -> PerSample:
        kind = self.kind
        assert kind is not None
        x = points.points(xp, kind, place, batch, scalars)
        samples = batch.samples(xp, kind.pack)

        def of_squares(squares: Array, output: Output) -> PerSample:
            squares = terms.scaled(squares, terms.one_or_nan(xp, x, output.scores, samples), samples)
            squares = squares + kind.eps if xp.is_own(kind.eps) or kind.eps else squares
            return self._kept(xp, batch, output, samples.means(terms.term(xp, kind, squares)), squares)

        def of_gradients(gradients: list[Array], output: Output) -> PerSample:
            return of_squares(
                terms.squared_norms(xp, kind, points.masked(xp, gradients, batch), samples), output
            )

        if self.takes_input_gradient:
            return critic.differentiate(of_gradients, x, batch.arrays)
        other = points.shifted(xp, x, kind.noise_scale, place, batch, scalars)
        output, moved = critic.output_pair(x, other, batch.arrays, refuses_half=kind.noise is None)
        return of_squares(terms.squared_slopes(xp, kind, output.scores, moved.scores, samples), output)

    def reduce(self, xp: Arrays, results: Results, scalars: Scalars) -> tuple[Array, Tree]:
        return _weighted(xp, self._penalty(xp, results), scalars.weight), None

    def _kept(self, xp: Arrays, batch: Batch, output: Output, terms: Array, squares: Array) -> PerSample:
        return PerSample(terms=terms)

    def _penalty(self, xp: Arrays, results: Results) -> Array:
        assert self.kind is not None
        found: list[Array] = [results[place].terms for place in self.penalised]
        if self.reduction == "none":
            return add_up(found)
        return add_up([xp.amax(term) if self.kind.term == "max" else term.mean() for term in found])


@dataclasses.dataclass(frozen=True)
class CriticLoss(Penalty):
    """A loss and a penalty. Its functions are `on_packed`. Without a `loss` it may have no fakes."""

    loss: str | Function | None = None
    extra: Function | None = None
    has_fake: bool = True

    advances_state = True

    def measure(self, xp: Arrays, critic: Critic, place: Place, batch: Batch, scalars: Scalars) -> PerSample:
        if place in self.penalised:
            return super().measure(xp, critic, place, batch, scalars)
        return PerSample(critic.output(batch.x, batch.arrays), segments=batch.segments)

    def reduce(self, xp: Arrays, results: Results, scalars: Scalars) -> tuple[Array, Tree]:
        """The total, and `Stats` without its buffers and with the functions' `aux` packed."""
        outputs = [results.get(place, PerSample()).output for place in ("real", "fake")]
        real, fake = (output and output.scores for output in outputs)
        penalty = None if self.kind is None else self._penalty(xp, results)
        loss, of_loss = self._loss(xp, real, fake, penalty, results.get("real", PerSample()).segments)
        weighted = None if penalty is None else _weighted(xp, penalty, scalars.weight)
        extra, of_extra = (
            self.extra(*(output and output.whole for output in outputs)) if self.extra else (None, None)
        )
        total = add_up([part for part in (loss, weighted, extra) if part is not None])
        loss, penalty = (xp.zeros_like(total) if part is None else part for part in (loss, penalty))
        found = [results[place].norms for place in self.penalised]
        norms = tuple(found) if len(found) > 1 else next(iter(found), None)
        *reported, extra = xp.tree_map(xp.reported, [loss, penalty, real, fake, norms, extra])
        return total, Stats._make([*reported, None, extra, [of_loss, of_extra]])

    def with_functions(self, wrap: Callable[[Function], Function]) -> Self:
        if not callable(self.loss) and self.extra is None:
            return self
        loss = wrap(self.loss) if callable(self.loss) else self.loss
        return dataclasses.replace(self, loss=loss, extra=self.extra and wrap(self.extra))

    @property
    def scored(self) -> tuple[Place, ...]:
        return self.kept if self.loss is None else ("real", "fake")

    @property
    def has_loss(self) -> bool:
        return self.loss is not None

    @property
    def kept(self) -> tuple[Place, ...]:
        return () if self.extra is None else ("real", "fake") if self.has_fake else ("real",)

    @property
    def pairs_samples(self) -> bool:
        return super().pairs_samples or self.loss == "relativistic"

    def _kept(self, xp: Arrays, batch: Batch, output: Output, terms: Array, squares: Array) -> PerSample:
        return PerSample(output, terms, xp.reported_root(squares), segments=batch.segments)

    def _loss(
        self, xp: Arrays, real: Scores, fake: Scores, penalty: Array | None, segments: Segments | None
    ) -> tuple[Array | None, Packed | None]:
        if self.loss is None:
            return None, None
        real, fake = xp.tree_map(xp.widen, (real, fake))
        if not isinstance(self.loss, str):
            return self.loss(packed(xp, real, "scores"), packed(xp, fake, "scores"))
        found = [
            term for pair in zip(each(real), each(fake), strict=True) for term in LOSSES[self.loss](xp, *pair)
        ]
        if self.reduction == "mean":
            return add_up([term.mean() for term in found]), None
        one_a_sample = found[0] if penalty is None else penalty  # with a pack, fewer than the rows
        samples = Samples(xp, (one_a_sample if segments is None else segments.sizes).shape[0], segments)
        return add_up([samples.means(term) for term in found]), None


class InputGradients(Objective):
    has_gradient = False

    def measure(self, xp: Arrays, critic: Critic, place: Place, batch: Batch, scalars: Scalars) -> PerSample:
        assert self.kind is not None
        x, samples = points.points(xp, self.kind, place, batch, scalars), batch.samples(xp, self.pack)

        def as_they_are(gradients: list[Array], output: Output) -> PerSample:
            shown = terms.flagged(xp, points.masked(xp, gradients, batch), x, output.scores, samples)
            if not self.has_gradient:
                shown = [xp.cast(g, leaf.dtype) for g, leaf in zip(shown, x, strict=True)]
            return PerSample(output if self.kept else None, gradients=critic.evaluation.like_data(xp, shown))

        return critic.differentiate(as_they_are, x, batch.arrays)

    def reduce(self, xp: Arrays, results: Results, scalars: Scalars) -> tuple[Array, Tree]:
        return None, xp.tree_map(xp.reported, [result.gradients for result in results.values()])


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientLoss(InputGradients):
    """`loss` is `on_packed`. If the value `is_detached`, a graph serves only the loss's own derivatives."""

    loss: Function
    is_detached: bool = False

    has_gradient = shows_gradients = advances_state = True

    def reduce(self, xp: Arrays, results: Results, scalars: Scalars) -> tuple[Array, Tree]:
        found = results["real"]
        value, aux = self.loss(found.output and found.output.whole, found.gradients)
        value = _weighted(xp, value, scalars.weight)
        return xp.constant(value) if self.is_detached else value, aux

    def with_functions(self, wrap: Callable[[Function], Function]) -> Self:
        return dataclasses.replace(self, loss=wrap(self.loss))

    @property
    def kept(self) -> tuple[Place, ...]:
        return ("real",)


@dataclasses.dataclass(frozen=True)
class PathLength(Objective):
    """StyleGAN2's. A length is the root of the mean over layers of the squared norm of `J^T noise`.

    Without a `channel_axis`, images that leave it in doubt are taken as `channels_first`, or refused.
    """

    channel_axis: int | None = None
    channels_first: bool = True

    warns_of_batch_norm = False

    def measure(self, xp: Arrays, critic: Critic, place: Place, batch: Batch, scalars: Scalars) -> PerSample:
        samples = batch.samples(xp, 1)

        def cotangent(images: Array) -> Array:
            if not batch.noise:
                noise = random.noise(xp, scalars.seed, 0, batch.rows, images, normal=True)
            elif (noise := batch.noise[0]).shape != images.shape:
                raise ValueError(
                    f"noise must have the shape of the generator's output, {tuple(images.shape)}; got "
                    f"{tuple(noise.shape)}. Leave it out to have it drawn."
                )
            return xp.cast(noise / math.sqrt(self._pixels(tuple(images.shape))), images.dtype)

        def lengths(gradients: list[Array], output: Output) -> PerSample:
            by_layer = [(xp.widen(g) ** 2).sum(-1) if g.ndim > 1 else xp.widen(g) ** 2 for g in gradients]
            squares = add_up([samples.means(layers) for layers in by_layer])
            flags = terms.one_or_nan(xp, batch.x, output.scores, samples)
            return PerSample(terms=terms.root(xp, terms.scaled(squares, flags, samples)))

        return critic.differentiate(lengths, batch.x, batch.arrays, cotangent)

    def reduce(self, xp: Arrays, results: Results, scalars: Scalars) -> tuple[Array, Tree]:
        lengths: Array = results["real"].terms
        old, decay = (_like(xp, number, lengths) for number in scalars.constants)
        mean = old + decay * (lengths.mean() - old)
        return ((lengths - mean) ** 2).mean(), xp.constant(mean)

    def _pixels(self, shape: tuple[int, ...]) -> int:
        axis, rank = self.channel_axis, len(shape)
        if axis is None and rank < 3:
            return 1
        if axis is None and (shape[1] <= _MOST_CHANNELS) != (shape[-1] <= _MOST_CHANNELS):
            axis = 1 if shape[1] <= _MOST_CHANNELS else -1
        elif axis is None and self.channels_first:
            axis = 1
        if type(axis) is not int or axis == 0 or not -rank < axis < rank:
            raise ValueError(
                f"channel_axis must name the channel axis of the generator's output, of shape {shape}; got "
                f"{axis!r}. Pass -1 for channels last, as in Flax, or 1 for channels first."
            )
        return math.prod(shape[1:]) // shape[axis]

    @property
    def uses_noise(self) -> bool:
        return True

    @property
    def is_mean_of_samples(self) -> bool:
        return False


def on_packed(name: str, function: object) -> Function:
    if not callable(function):
        raise TypeError(f"{name} must be a function; got {describe(function)}.")
    return OnPacked(name, function)


@dataclasses.dataclass(frozen=True)
class OnPacked:
    """A function of the user's, from pytrees to a number and perhaps `aux`, as one that engines can run."""

    name: str
    function: Function

    def __call__(self, first: Packed, second: Packed | None) -> tuple[Array, Tree]:
        found = self.function(first.unpacked(), second and second.unpacked())
        return _checked(first.skeleton.xp, self.name, found)


def _checked(xp: Arrays, name: str, found: Tree) -> tuple[Array, Tree]:
    value, aux = found if isinstance(found, tuple | list) and len(found) == 2 else (found, None)
    if not is_array(value) or value.ndim:
        raise ValueError(f"{name} must return a 0-d array; got {describe(value)}. Take the mean.")
    if not (xp.is_own(value) and xp.is_float(value)):
        raise TypeError(f"{name} must return a real array of the critic's framework; got {describe(value)}.")
    return xp.widen(value), None if aux is None else packed(xp, aux, f"{name}'s aux")


def _weighted(xp: Arrays, penalty: Array, weight: float | Array) -> Array:
    return penalty if isinstance(weight, float) and weight == 1 else penalty * _like(xp, weight, penalty)


def _like(xp: Arrays, number: float | Array, array: Array) -> float | Array:
    return number if isinstance(number, float) else xp.cast(number, array.dtype)
