"""Reduce the readings to the value that is returned and differentiated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from purepen._arrays import Array, Arrays
from purepen._calling import Scores, each
from purepen._frameworks import describe, is_array
from purepen._losses import LOSSES
from purepen._plan import Plan, Shared
from purepen._readings import Reading, add_up, mean_per_sample


class Stats(NamedTuple):
    """What `critic_loss` saw, with no graph. A part that was left out is zero; what was not run is None."""

    loss: Array
    penalty: Array
    real_scores: Scores | None
    fake_scores: Scores | None
    gradient_norms: Any
    buffers: Any


def reduce(xp: Arrays, plan: Plan, readings: Sequence[Reading], shared: Shared) -> tuple[Array, Any]:
    """The value, and what the public function returns beside it."""
    if plan.goal == "input-gradients":
        return None, readings[0].gradients
    if plan.goal == "path-length":
        lengths: Array = readings[0].terms
        old, decay = _like(xp, shared.running_mean, lengths), _like(xp, shared.decay, lengths)
        mean = old + decay * (lengths.mean() - old)
        return ((lengths - mean) ** 2).mean(), xp.constant(mean)

    penalty = _penalty(xp, plan, readings)
    weighted = penalty
    if penalty is not None and not (isinstance(shared.weight, float) and shared.weight == 1):
        weighted = penalty * _like(xp, shared.weight, penalty)
    if plan.goal == "penalty":
        return weighted, None

    scores = {visit.place: reading.scores for visit, reading in zip(plan.visits, readings, strict=True)}
    real, fake = scores.get("real"), scores.get("fake")
    loss = _loss(xp, plan, real, fake, penalty)
    total = add_up([part for part in (loss, weighted) if part is not None])
    zero = xp.zeros_like(total)
    norms = [reading.norms for reading in readings if reading.norms is not None]
    stats = Stats(
        loss=zero if loss is None else loss,
        penalty=zero if penalty is None else penalty,
        real_scores=real,
        fake_scores=fake,
        gradient_norms=tuple(norms) if len(norms) > 1 else next(iter(norms), None),
        buffers={},
    )
    return total, xp.tree_map(xp.constant, stats)


def couples_samples(plan: Plan) -> bool:
    """Whether one sample's share of the gradient depends on the other samples' readings."""
    return (
        plan.goal == "path-length"
        or callable(plan.loss)
        or (plan.kind is not None and plan.kind.term == "max")
    )


def _like(xp: Arrays, number: Any, array: Array) -> Any:
    return number if isinstance(number, float) else xp.cast(number, array.dtype)


def _penalty(xp: Arrays, plan: Plan, readings: Sequence[Reading]) -> Array | None:
    if plan.kind is None:
        return None
    terms = [reading.terms for reading in readings if reading.terms is not None]
    if plan.reduction == "none":
        return add_up(terms)
    return add_up([xp.amax(term) if plan.kind.term == "max" else term.mean() for term in terms])


def _loss(xp: Arrays, plan: Plan, real: Scores, fake: Scores, penalty: Array | None) -> Array | None:
    if plan.loss is None:
        return None
    if callable(plan.loss):
        loss = plan.loss(xp.tree_map(xp.widen, real), xp.tree_map(xp.widen, fake))
        if not is_array(loss) or loss.ndim:
            raise ValueError(f"loss must return a 0-d array; got {describe(loss)}. Take the mean.")
        return loss
    formula = LOSSES[plan.loss]
    pairs = zip(each(real), each(fake), strict=True)
    terms = [term for on_real, on_fake in pairs for term in formula(xp, xp.widen(on_real), xp.widen(on_fake))]
    if plan.reduction == "none":
        samples = len(terms[0] if penalty is None else penalty)  # with a pack, fewer than the rows
        return add_up([mean_per_sample(term, samples) for term in terms])
    return add_up([term.mean() for term in terms])
