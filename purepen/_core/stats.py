"""What `critic_loss` returns beside its total."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

from purepen._core.arrays import Array, Tree
from purepen._core.evaluation import Scores

A = TypeVar("A")
Update: TypeAlias = Callable[[], None]
"""Gives the critic the state that its passes would have left."""


class Outcome(NamedTuple):
    """An objective's value, the constants that it returned beside that, and the state if it reports any."""

    value: Array
    aux: Tree
    buffers: Tree = None
    update: Update | None = None


class _Fields(NamedTuple, Generic[A]):
    loss: A
    penalty: A
    real_scores: Scores | None
    fake_scores: Scores | None
    gradient_norms: Tree
    buffers: Tree


class Stats(_Fields[A]):
    """What `critic_loss` saw, with no graph. A part that was left out is zero; what was not run is None.

    It is a named tuple of six fields. `extra` and `aux`, which are what `extra=` returned, are attributes.
    """

    extra: A | None = None
    aux: Tree = None
    _update: Update | None = None

    @classmethod
    def of(cls, outcome: Outcome) -> Self:
        *fields, extra, aux = outcome.aux
        added = {"extra": extra, "aux": None if aux is None else aux.unpacked(), "_update": outcome.update}
        return cls._with([*fields, outcome.buffers or {}], added)

    @classmethod
    def _with(cls, fields: Iterable[Tree], attributes: dict[str, Tree]) -> Self:
        stats = cls._make(fields)
        vars(stats).update((name, value) for name, value in attributes.items() if value is not None)
        return stats

    def _replace(self, **changes: Tree) -> Self:
        added = {name: changes.pop(name) for name in ("extra", "aux") if name in changes}
        return self._with(super()._replace(**changes), vars(self) | added)

    @property
    def _asdict(self) -> Callable[[], dict[str, Tree]]:
        """As a method it would make torch take this for a plain named tuple, and drop the attributes."""
        return super()._asdict

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_update"}

    def flattened(self) -> tuple[list[tuple[str, Tree]], tuple[str, ...]]:
        """As a pytree: its children by name, and the attributes among them. The tie to the critic is lost."""
        added = self.__getstate__()
        return [*zip(self._fields, self, strict=True), *added.items()], tuple(added)

    @classmethod
    def unflattened(cls, added: Iterable[str], children: Iterable[Tree]) -> Self:
        values = list(children)
        return cls._with(
            values[: len(cls._fields)], dict(zip(added, values[len(cls._fields) :], strict=True))
        )


def update_state(stats: Stats[Any]) -> None:
    """Give the critic the state that an ordinary pass over real and then fake would have left.

    That is a torch module's buffers, the parameters that the pass initialised and the attributes that it
    assigned, or an NNX model's variables. Call it before the critic runs again. If it would overwrite a later
    change, such as the optimiser's step on a parameter that the pass wrote to, it raises and changes nothing.

    >>> import purepen, torch
    >>> critic = torch.nn.Sequential(torch.nn.InstanceNorm1d(1, track_running_stats=True), torch.nn.Flatten())
    >>> total, stats = purepen.critic_loss(critic, None, torch.ones(4, 1, 2), torch.ones(4, 1, 2), kind=None)
    >>> purepen.update_state(stats)
    >>> critic[0].running_mean
    tensor([0.1900])
    """
    if not isinstance(stats, Stats):
        raise TypeError(f"stats must be the second result of critic_loss; got a {type(stats).__name__}.")
    if stats._update is not None:
        stats._update()
    elif stats.buffers or not hasattr(stats.loss, "aval"):  # a JAX critic's state is all in `buffers`
        raise ValueError(
            "stats must come straight from critic_loss, but this one has been copied, or returned from a "
            "transform such as jit or grad, and no longer knows its critic. Call update_state inside that "
            "function, or load stats.buffers: nnx.update(model, stats.buffers), or load_state_dict in torch."
        )
