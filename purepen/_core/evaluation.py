"""One evaluation of the critic: where it takes place, the arrays it needs, and what must come back."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from purepen._core.arrays import Array, Arrays, Structure, Tree
from purepen._core.frameworks import check_depth, describe, is_array
from purepen._core.options import Function
from purepen._core.samples import Samples, Segments, rows_of
from purepen._core.trees import Hole, Packed, Skeleton, packed

T = TypeVar("T")
Place: TypeAlias = Literal["real", "fake", "between", "near-real"]
Scores: TypeAlias = Tree
"""One array, or a list of them, batch axis first."""


class Output(NamedTuple):
    """The scores of one pass and, if the objective needs that, all that the critic returned."""

    scores: Scores
    whole: Packed | tuple[()] = ()


Term: TypeAlias = Callable[[list[Array], Output], T]
"""What is made of the input gradients and the output."""
Cotangent: TypeAlias = Callable[[Array], Array]
"""A function from an array of scores to the weights with which they are summed."""


def each(scores: Scores) -> list[Array]:
    return scores if isinstance(scores, list) else [scores]


class Batch(NamedTuple):
    """The arrays of one evaluation. All are per-sample, so a chunk or a `vmap` may slice them alike.

    Attributes:
        toward: The other end of an interpolation from `x`.
        arrays: Those in `args` and `kwargs`.
        rows: Each row's number in the whole batch, from which its noise is drawn.
        noise: The caller's own or the global generator's, in place of that.
        segments: Only of a batch that is never sliced.
    """

    x: list[Array]
    toward: list[Array]
    alpha: list[Array]
    masks: list[Array]
    arrays: list[Array]
    rows: Array | None
    noise: list[Array]
    segments: Segments | None

    def samples(self, xp: Arrays, pack: int) -> Samples:
        size = rows_of(self.x) // pack if self.segments is None else self.segments.sizes.shape[0]
        return Samples(xp, size, self.segments)


class Scalars(NamedTuple):
    """What all samples share. `spreads` are the data's standard deviations; `constants` the objective's."""

    weight: float | Array
    seed: Array | None
    spreads: list[Array]
    constants: list[Array]


class Critic(Protocol):
    """A backend's view of the user's critic at one evaluation."""

    evaluation: "Evaluation"

    def output(self, x: list[Array], arrays: list[Array]) -> Output: ...

    def output_pair(
        self, x: list[Array], other: list[Array], arrays: list[Array], *, refuses_half: bool
    ) -> tuple[Output, Output]:
        """The outputs at two points, with the same state and randomness."""

    def differentiate(
        self, term: Term[T], x: list[Array], arrays: list[Array], cotangent: Cotangent | None = None
    ) -> T:
        """`term` of the gradient of each sample's summed scores."""


@dataclasses.dataclass(slots=True)
class Evaluation:
    """How the critic is called at one place, on flat lists of arrays.

    Attributes:
        structure, arguments: The data, and `args` and `kwargs` if there are any, without their arrays.
        segments: How many samples there are, if they are of unequal size.
        keeps_output: Whether the objective needs more of the critic's output than the scores.
        is_split: Whether the critic sees a chunk or a sample at a time.
        needs_batch: Whether the scores must have a batch axis.
        squeezed: A lone sample's scores came without a batch axis. `squeeze()` does that and is harmless; a
            mean over the batch does too, and only a larger batch tells them apart.
    """

    place: Place
    structure: Structure = None
    arguments: Skeleton | None = None
    score: Function | None = None
    pack: int = 1
    segments: int | None = None
    keeps_output: bool = False
    is_split: bool = False
    needs_batch: bool = True
    squeezed: bool = False

    def operands(
        self, xp: Arrays, x: Sequence[Array], arrays: Sequence[Array]
    ) -> tuple[Tree, Sequence[object], Mapping[str, object]]:
        """The critic's data, `args` and `kwargs`: copies, which it may overwrite."""
        args, kwargs = (), {}
        if self.arguments is not None:
            # A trainable tensor that all samples share is passed as it is, as if the critic closed over it.
            args, kwargs = self.arguments.filled(
                map(xp.copy, arrays), lambda leaf: leaf if xp.is_trainable(leaf) else xp.copy(leaf)
            )
        return xp.unflatten(self.structure, list(map(xp.copy, x))), args, kwargs

    def output(self, xp: Arrays, found: Tree, rows: int) -> Output:
        """Check what was `picked`, and make an `Output` of it."""
        if not self.keeps_output:
            return Output(self._scores(xp, found, rows))
        scores, whole = self._scores(xp, found[0], rows), Packed(*found[1:])
        for array in whole.arrays if self.is_split else ():
            if array.shape[:1] not in ((rows,), (rows // self.pack,)):
                raise unsplittable(f"has shape {tuple(array.shape)} and dtype {array.dtype} for {rows} rows")
        return Output(scores, whole)

    def picked(self, xp: Arrays, data: Tree, output: Tree) -> Tree:
        """What is needed of the critic's output."""
        if not self.keeps_output:
            check_depth("critic_fn's output", output)
            return output if self.score is None else self.score(output)
        rows = xp.flatten(data)[0][0].shape[0] if self.is_split else None
        whole = packed(xp, output, "critic_fn's output", rows=rows)
        return output if self.score is None else self.score(output), *whole

    def like_data(self, xp: Arrays, arrays: list[Array]) -> Packed:
        return Packed(arrays, Skeleton(xp, self.structure, (Hole.ARRAY,) * len(arrays)))

    def _scores(self, xp: Arrays, output: Tree, rows: int) -> Scores:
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
            first = next(iter(output)) if isinstance(output, Mapping) else 0
            raise ValueError(
                f"score must say what to differentiate, since critic_fn returned {len(found)} arrays. Pass "
                f"score=lambda out: out[{first!r}] if that is the logits, or score=list for several scales."
            )
        return self._checked(xp, found[0], rows)

    def _checked(self, xp: Arrays, scores: Array, rows: int) -> Array:
        if not xp.is_float(scores):
            raise TypeError(
                f"critic_fn must return real floating-point scores; got dtype {scores.dtype}. "
                "Return the logits, not a decision."
            )
        samples = self.segments or rows // self.pack
        if not self.needs_batch or (scores.ndim and scores.shape[0] in (rows, samples)):
            return scores
        if samples == 1:
            self.squeezed = True
            return scores[None]
        raise ValueError(
            f"critic_fn must return scores with the batch axis first, {samples} here; got shape "
            f"{tuple(scores.shape)}. Return each sample's scores, not their mean or a flattened map. If a "
            "sample has several rows, give each one's number in segments=, as for graphs; or, only if all "
            "have equally many, Kind(pack=...)."
        )


def unsplittable(fault: str) -> ValueError:
    return ValueError(
        'chunk_size and method="vmap" join the critic\'s outputs on parts of the batch, so each array must '
        f"have the batch axis first, or be a 0-d mean over the samples; but one {fault}. Return what it is "
        "computed from, for each sample, and compute it in the function that you pass; or leave it out."
    )
