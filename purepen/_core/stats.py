"""What a call returns beside its value."""

from typing import Generic, NamedTuple, TypeVar

from purepen._core.arrays import Array, Tree
from purepen._core.evaluation import Scores

A = TypeVar("A")


class Outcome(NamedTuple):
    """An objective's value, what it returned beside that, and the buffers if it advances them."""

    value: Array
    aux: Tree
    buffers: Tree = None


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
