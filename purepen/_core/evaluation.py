"""One evaluation of the critic: where it takes place, the arrays it needs, and what must come back."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from purepen._core.arrays import Array, Arrays, Structure, Tree
from purepen._core.frameworks import describe, is_array
from purepen._core.inputs import Arguments
from purepen._core.options import Function

T = TypeVar("T")
Place: TypeAlias = Literal["real", "fake", "between", "near-real"]
Scores: TypeAlias = Tree
"""One array, or a list of them, batch axis first."""
Term: TypeAlias = Callable[[list[Array], Scores], T]
"""What is made of the input gradients and the scores."""
Cotangent: TypeAlias = Callable[[Array], Array]
"""From an array of scores, the weights with which they are summed."""


def each(scores: Scores) -> list[Array]:
    return scores if isinstance(scores, list) else [scores]


class Batch(NamedTuple):
    """The arrays of one evaluation. All are per-sample, so a chunk or a `vmap` may slice them alike.

    Attributes:
        toward: The other end of an interpolation from `x`.
        arrays: Those in `args` and `kwargs`.
        rows: Each row's number in the whole batch, from which its noise is drawn.
    """

    x: list[Array]
    toward: list[Array]
    alpha: list[Array]
    masks: list[Array]
    arrays: list[Array]
    rows: Array | None
    noise: Array | None


class Scalars(NamedTuple):
    """What all samples share. `spreads` are the data's standard deviations; `constants` the objective's."""

    weight: float | Array
    seed: Array | None
    spreads: list[Array]
    constants: list[Array]


class Critic(Protocol):
    """A backend's view of the user's critic at one evaluation."""

    def scores(self, x: list[Array], arrays: list[Array]) -> Scores: ...

    def score_pair(self, x: list[Array], other: list[Array], arrays: list[Array]) -> tuple[Scores, Scores]:
        """The scores at two points, with the same state and randomness."""

    def differentiate(
        self, term: Term[T], x: list[Array], arrays: list[Array], cotangent: Cotangent | None = None
    ) -> T:
        """`term` of the gradient of each sample's summed scores."""


@dataclasses.dataclass(slots=True)
class Evaluation:
    """How the critic is called at one place, on flat lists of arrays.

    `squeezed` says that a lone sample's scores came without a batch axis. `squeeze()` does that and is
    harmless; a mean over the batch does too, and only a larger batch tells them apart.
    """

    place: Place
    structure: Structure
    arguments: Arguments
    score: Function | None
    pack: int
    squeezed: bool = False

    @property
    def advances_state(self) -> bool:
        """State passes from real to fake. Any other place starts afresh, as in a call of its own."""
        return self.place in ("real", "fake")

    def __call__(self, xp: Arrays, critic: Function, x: Sequence[Array], arrays: Sequence[Array]) -> Scores:
        """`critic` must apply `score` itself, with `scored`."""
        args, kwargs = self.arguments.filled(xp, arrays)
        output = critic(xp.unflatten(self.structure, [xp.copy(leaf) for leaf in x]), *args, **kwargs)
        rows = x[0].shape[0]
        if is_array(output):
            return self._checked(xp, output, rows)
        found = [leaf for leaf in xp.flatten(output)[0] if is_array(leaf)]
        if not found:
            raise TypeError(
                f"{'score' if self.score else 'critic_fn'} must return an array of scores; got "
                f"{describe(output)}. Pick the scores out with score=lambda out: ..."
            )
        if self.score is not None:
            return [self._checked(xp, leaf, rows) for leaf in found]
        if len(found) > 1:
            raise ValueError(
                f"score must say what to differentiate, since critic_fn returned {len(found)} arrays. "
                "Pass score=lambda out: out[0] for (logits, features), or score=list for multi-scale logits."
            )
        return self._checked(xp, found[0], rows)

    def scored(self, output: Tree) -> Tree:
        return output if self.score is None else self.score(output)

    def _checked(self, xp: Arrays, scores: Array, rows: int) -> Array:
        if not xp.is_float(scores):
            raise TypeError(
                f"critic_fn must return real floating-point scores; got dtype {scores.dtype}. "
                "Return the logits, not a decision."
            )
        if scores.ndim and scores.shape[0] in (rows, rows // self.pack):
            return scores
        if rows == self.pack:
            self.squeezed = True
            return scores[None]
        raise ValueError(
            f"critic_fn must return scores with the batch axis first, {rows} rows here; got shape "
            f"{tuple(scores.shape)}. Return each sample's scores, not their mean or a flattened map; if it "
            "scores groups of rows, say so with Kind(pack=...)."
        )
