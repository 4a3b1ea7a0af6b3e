"""Call the user's critic on flat lists of arrays, and check what comes back."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from purepen._arrays import Array, Arrays
from purepen._data import Arguments
from purepen._frameworks import describe, is_array

Scores: TypeAlias = Any
"""One array, or a list of them, batch axis first."""


def each(scores: Scores) -> list[Array]:
    return scores if isinstance(scores, list) else [scores]


@dataclasses.dataclass
class Caller:
    """How the critic is called at one visit.

    `squeezed` says that a lone sample's scores came without a batch axis. `squeeze()` does that and is
    harmless; a mean over the batch does too, and only a larger batch tells them apart.
    """

    structure: Any
    arguments: Arguments
    score: Callable[[Any], Any] | None
    pack: int
    squeezed: bool = False

    def __call__(
        self, xp: Arrays, critic: Callable[..., Any], x: Sequence[Array], arrays: Sequence[Array]
    ) -> Scores:
        rows = x[0].shape[0]
        args, kwargs = self.arguments.filled(xp, arrays)
        output = critic(xp.unflatten(self.structure, [xp.copy(leaf) for leaf in x]), *args, **kwargs)
        if self.score is not None:
            output = self.score(output)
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
