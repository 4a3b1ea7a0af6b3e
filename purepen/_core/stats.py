"""What a call returns beside its value, and the state that it owes the critic."""

import functools
import weakref
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from purepen._core.arrays import Array, Tree
from purepen._core.evaluation import Scores
from purepen._core.frameworks import describe, framework_of, is_array

A = TypeVar("A")


class Update(Protocol):
    def __call__(self, in_backward: bool = False) -> None:
        """Give the critic the state that its passes would have left. A second call does nothing."""


class Outcome(NamedTuple):
    """An objective's value, what it returned beside that, and the state if it advances any."""

    value: Array
    aux: Tree
    buffers: Tree = None
    update: Update | None = None


class Stats(NamedTuple, Generic[A]):
    """What `critic_loss` saw. Read it by name. A part that was left out is zero; what was not run is None."""

    loss: A
    penalty: A
    real_scores: Scores | None
    fake_scores: Scores | None
    gradient_norms: Tree
    buffers: Tree
    extra: A | None = None
    aux: Tree = None


_updates: dict[int, tuple[weakref.ref[Array], Update]] = {}
"""By the id of a torch call's total and of its `stats.loss`, for as long as those live."""


def offer_update(update: Update | None, *results: Array) -> None:
    """Let `update_state` find `update` from each of `results`."""
    if update is not None:
        for result in results:
            _updates[id(result)] = weakref.ref(result, functools.partial(_updates.pop, id(result))), update


def update_state(stats: Stats[Any] | Array) -> None:
    """Advance the critic's state now, as `backward()` on the total otherwise does.

    It takes `critic_loss`'s `stats`, or the total of `critic_loss` or `gradient_loss`. Use it when the
    critic runs again before `backward()`, or when there is none. If it would overwrite a later change, it
    raises and changes nothing. A JAX call has already updated its NNX model, so there it does nothing.

    >>> import purepen, torch
    >>> critic = torch.nn.Sequential(torch.nn.InstanceNorm1d(1, track_running_stats=True), torch.nn.Flatten())
    >>> total, stats = purepen.critic_loss(critic, None, torch.ones(4, 1, 2), torch.ones(4, 1, 2), kind=None)
    >>> purepen.update_state(stats)
    >>> critic[0].running_mean
    tensor([0.1900])
    """
    array = stats.loss if isinstance(stats, Stats) else stats
    if not is_array(array):
        raise TypeError(
            f"update_state takes critic_loss's stats, or the total of critic_loss or gradient_loss; got "
            f"{describe(stats)}."
        )
    if id(array) in _updates:
        _updates[id(array)][1]()
    elif framework_of(array) != "jax":
        raise ValueError(
            "update_state needs a result straight from critic_loss or gradient_loss, but this one has been "
            "copied, computed from one, or returned from a transform, and does not know its critic. Pass the "
            "original, or load stats.buffers with load_state_dict."
        )
