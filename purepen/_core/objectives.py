"""One objective for each public function: what it measures of each sample, and how it reduces that."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

from purepen._core import points, random, terms
from purepen._core.arrays import Array, Arrays, Tree
from purepen._core.evaluation import Batch, Critic, Place, Scalars, Scores, each
from purepen._core.frameworks import describe, is_array
from purepen._core.kinds import Kind, check_choice
from purepen._core.losses import LOSSES
from purepen._core.options import Function, Reduction
from purepen._core.terms import add_up, mean_per_sample

A = TypeVar("A")


class Stats(NamedTuple, Generic[A]):
    """What `critic_loss` saw, with no graph. A part that was left out is zero; what was not run is None."""

    loss: A
    penalty: A
    real_scores: Scores | None
    fake_scores: Scores | None
    gradient_norms: Tree
    buffers: Tree


class PerSample(NamedTuple):
    """What one evaluation measured, batch axis first."""

    scores: Scores | None = None
    terms: Array | None = None
    norms: Array | None = None
    gradients: list[Array] | None = None


Results = Mapping[Place, PerSample]


@dataclasses.dataclass(frozen=True)
class Objective:
    """It holds no array, so that it can key compiled code. A subclass adds `measure` and `reduce`."""

    kind: Kind | None
    reduction: Reduction = "mean"

    has_gradient: ClassVar[bool] = True
    reports_buffers: ClassVar[bool] = False
    warns_of_batch_norm: ClassVar[bool] = True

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
        """The value to differentiate, and the constants that are returned beside it."""
        raise NotImplementedError

    def with_functions(self, wrap: Callable[[Function], Function]) -> Self:
        """With `wrap` around each of the user's functions that `reduce` calls."""
        return self

    @property
    def scored(self) -> tuple[Place, ...]:
        """Where the scores themselves are differentiated."""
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
    def draws_noise(self) -> bool:
        return self.kind is not None and (self.kind.points == "near-real" or self.kind.term == "difference")

    @property
    def pairs_samples(self) -> bool:
        """Whether real and fake must have one shape."""
        return "between" in self.penalised or self.reduction == "none"

    @property
    def is_mean_of_samples(self) -> bool:
        """Whether each sample's share of the gradient can be had without the other samples."""
        return self.kind is None or self.kind.term != "max"


class Penalty(Objective):
    def measure(self, xp: Arrays, critic: Critic, place: Place, batch: Batch, scalars: Scalars) -> PerSample:
        kind = self.kind
        assert kind is not None
        x = points.points(xp, kind, place, batch, scalars)
        samples = x[0].shape[0] // kind.pack

        def of_squares(squares: Array, scores: Scores) -> PerSample:
            squares = terms.showing_nan(xp, squares, x, scores, samples)
            squares = squares + kind.eps if kind.eps else squares
            return self._kept(xp, scores, mean_per_sample(terms.term(xp, kind, squares), samples), squares)

        def of_gradients(gradients: list[Array], scores: Scores) -> PerSample:
            return of_squares(terms.squared_norms(xp, kind, points.masked(xp, gradients, batch)), scores)

        if self.takes_input_gradient:
            return critic.differentiate(of_gradients, x, batch.arrays)
        other = points.shifted(xp, x, kind.noise_scale, place, batch, scalars)
        scores, moved = critic.score_pair(x, other, batch.arrays)
        change = terms.totals(xp, each(moved), samples) - terms.totals(xp, each(scores), samples)
        return of_squares((change / kind.noise_scale) ** 2, scores)

    def reduce(self, xp: Arrays, results: Results, scalars: Scalars) -> tuple[Array, Tree]:
        return _weighted(xp, self._penalty(xp, results), scalars.weight), None

    def _kept(self, xp: Arrays, scores: Scores, terms: Array, squares: Array) -> PerSample:
        return PerSample(terms=terms)

    def _penalty(self, xp: Arrays, results: Results) -> Array:
        assert self.kind is not None
        found: list[Array] = [results[place].terms for place in self.penalised]
        if self.reduction == "none":
            return add_up(found)
        return add_up([xp.amax(term) if self.kind.term == "max" else term.mean() for term in found])


@dataclasses.dataclass(frozen=True)
class CriticLoss(Penalty):
    loss: str | Function | None = None

    reports_buffers = True

    def measure(self, xp: Arrays, critic: Critic, place: Place, batch: Batch, scalars: Scalars) -> PerSample:
        if place in self.penalised:
            return super().measure(xp, critic, place, batch, scalars)
        return PerSample(critic.scores(batch.x, batch.arrays))

    def reduce(self, xp: Arrays, results: Results, scalars: Scalars) -> tuple[Array, Tree]:
        real, fake = (results[place].scores if place in results else None for place in ("real", "fake"))
        penalty = None if self.kind is None else self._penalty(xp, results)
        loss = None if self.loss is None else self._loss(xp, real, fake, penalty)
        weighted = None if penalty is None else _weighted(xp, penalty, scalars.weight)
        total = add_up([part for part in (loss, weighted) if part is not None])
        parts = [xp.zeros_like(total) if part is None else part for part in (loss, penalty)]
        found = [results[place].norms for place in self.penalised]
        norms = tuple(found) if len(found) > 1 else next(iter(found), None)
        return total, xp.tree_map(xp.constant, Stats(parts[0], parts[1], real, fake, norms, buffers={}))

    def with_functions(self, wrap: Callable[[Function], Function]) -> Self:
        return dataclasses.replace(self, loss=wrap(self.loss)) if callable(self.loss) else self

    @property
    def scored(self) -> tuple[Place, ...]:
        return () if self.loss is None else ("real", "fake")

    @property
    def pairs_samples(self) -> bool:
        return super().pairs_samples or self.loss == "relativistic"

    @property
    def is_mean_of_samples(self) -> bool:
        return super().is_mean_of_samples and not callable(self.loss)

    def _kept(self, xp: Arrays, scores: Scores, terms: Array, squares: Array) -> PerSample:
        return PerSample(scores, terms, xp.sqrt(xp.constant(squares)))

    def _loss(self, xp: Arrays, real: Scores, fake: Scores, penalty: Array | None) -> Array:
        real, fake = xp.tree_map(xp.widen, (real, fake))
        if not isinstance(self.loss, str):
            assert self.loss is not None
            loss = self.loss(real, fake)
            if not is_array(loss) or loss.ndim:
                raise ValueError(f"loss must return a 0-d array; got {describe(loss)}. Take the mean.")
            return loss
        found = [
            term for pair in zip(each(real), each(fake), strict=True) for term in LOSSES[self.loss](xp, *pair)
        ]
        if self.reduction == "none":
            samples = len(found[0] if penalty is None else penalty)  # with a pack, fewer than the rows
            return add_up([mean_per_sample(term, samples) for term in found])
        return add_up([term.mean() for term in found])


class InputGradients(Objective):
    has_gradient = False

    def measure(self, xp: Arrays, critic: Critic, place: Place, batch: Batch, scalars: Scalars) -> PerSample:
        assert self.kind is not None
        x = points.points(xp, self.kind, place, batch, scalars)
        samples = x[0].shape[0] // self.pack

        def as_they_are(gradients: list[Array], scores: Scores) -> PerSample:
            shown = [
                terms.showing_nan(xp, g, x, scores, samples) for g in points.masked(xp, gradients, batch)
            ]
            return PerSample(gradients=shown)

        return critic.differentiate(as_they_are, x, batch.arrays)

    def reduce(self, xp: Arrays, results: Results, scalars: Scalars) -> tuple[Array, Tree]:
        return None, [xp.constant(g) for result in results.values() for g in result.gradients or ()]


@dataclasses.dataclass(frozen=True)
class PathLength(Objective):
    """StyleGAN2's. A length is the root of the mean over layers of the squared norm of `J^T noise`."""

    has_noise: bool = False

    warns_of_batch_norm = False

    def measure(self, xp: Arrays, critic: Critic, place: Place, batch: Batch, scalars: Scalars) -> PerSample:
        samples = batch.x[0].shape[0]

        def cotangent(images: Array) -> Array:
            if batch.noise is None:
                noise = random.noise(xp, scalars.seed, 0, batch.rows, images, normal=True)
            elif (noise := batch.noise).shape != images.shape:
                raise ValueError(
                    f"noise must have the shape of the generator's output, {tuple(images.shape)}; got "
                    f"{tuple(noise.shape)}. Leave it out to have it drawn."
                )
            return xp.cast(noise / math.sqrt(math.prod(images.shape[2:])), images.dtype)

        def lengths(gradients: list[Array], images: Scores) -> PerSample:
            by_layer = [(xp.widen(g) ** 2).sum(-1) if g.ndim > 1 else xp.widen(g) ** 2 for g in gradients]
            squares = add_up([mean_per_sample(layers, samples) for layers in by_layer])
            return PerSample(terms=terms.root(xp, terms.showing_nan(xp, squares, batch.x, images, samples)))

        return critic.differentiate(lengths, batch.x, batch.arrays, cotangent)

    def reduce(self, xp: Arrays, results: Results, scalars: Scalars) -> tuple[Array, Tree]:
        lengths: Array = results["real"].terms
        old, decay = (_like(xp, number, lengths) for number in scalars.constants)
        mean = old + decay * (lengths.mean() - old)
        return ((lengths - mean) ** 2).mean(), xp.constant(mean)

    @property
    def draws_noise(self) -> bool:
        return not self.has_noise

    @property
    def is_mean_of_samples(self) -> bool:
        return False


def _weighted(xp: Arrays, penalty: Array, weight: float | Array) -> Array:
    return penalty if isinstance(weight, float) and weight == 1 else penalty * _like(xp, weight, penalty)


def _like(xp: Arrays, number: float | Array, array: Array) -> float | Array:
    return number if isinstance(number, float) else xp.cast(number, array.dtype)
