"""A problem is a critic, its data and every option of one call. Its arrays are NumPy's, for all backends."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from purepen import Kind
from tests.properties.critics import PLAIN, bodies_around, critic_of, sample_shapes
from tests.properties.layers import pick
from tests.properties.modules import HEADS, SCORES, Critic

NAMES = (
    *("wgan-gp", "r1", "r2", "r1+r2", "wgan-lp", "linear-lp"),
    *("zero-gp", "wgan-div", "max-gp", "dragan", "approx-r1"),
)
SEEDS = st.integers(0, 2**32 - 1)


def paired_squares(real, fake):
    """A loss of the user's own, which couples the samples and takes the first array of scores."""
    real, fake = (scores[0] if isinstance(scores, list) else scores for scores in (real, fake))
    return ((real - fake.mean() - 1) ** 2).mean()


PRIVATE_NAMES = tuple(name for name in NAMES if name != "dragan")
"""The kinds that `per_sample_grads` takes."""
NAMED_LOSSES = ("logistic", "wasserstein", "hinge", "least-squares", "relativistic")
LOSSES = (*NAMED_LOSSES, paired_squares)


class Arrays(NamedTuple):
    real: Any
    fake: Any
    alpha: Any
    mask: Any
    args: tuple[Any, ...]
    fake_args: tuple[Any, ...] | None
    kwargs: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Problem:
    """With `loss` or without `kind`, the call is `critic_loss`; else it is `penalty`.

    Attributes:
        alpha: None to have it drawn from `key`, `"sample"` or `"element"`.
        mask: None, or the shape of the mask.
        extras: Which of `args`, `fake_args` and `kwargs` are passed.
        spelling: How the critic and its parameters are passed; see `running.SPELLINGS`.
        large: Whether to take the routes that purepen keeps for large tensors.
    """

    critic: Critic
    shape: tuple[int, ...]
    seed: int
    kind: str | Kind | None
    loss: Any
    tree: bool
    key: int
    alpha: str | None
    mask: tuple[int, ...] | None
    extras: tuple[str, ...]
    weight: float
    weight_is_array: bool
    reduction: str
    detach: bool
    method: str
    chunk_size: int | None
    spelling: str
    large: bool
    dtype: str = "float64"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    @property
    def samples(self):
        return self.shape[0] // self.critic.pack

    @property
    def score(self):
        return SCORES.get(self.critic.head)

    def options(self):
        """Those that hold no array."""
        names = ("kind", "key", "score", "reduction", "detach", "method", "chunk_size")
        return {name: getattr(self, name) for name in names}

    def weights(self):
        named = self.critic.named_parameters()
        return {name: tensor.detach().numpy().astype(self.dtype) for name, tensor in named}

    def arrays(self):
        """Continuous draws, which miss every kink, and are exact in float32."""
        rng, rows = np.random.default_rng([self.seed, 1]), self.shape[0]

        def array(draw, shape):
            return draw(shape).astype(np.float32).astype(self.dtype)

        def like_data(draw, shape=self.shape):
            return (
                {"image": array(draw, shape), "side": array(draw, (rows, 2))}
                if self.tree
                else array(draw, shape)
            )

        real, fake = like_data(rng.standard_normal), like_data(rng.standard_normal)
        alphas = {None: None, "sample": array(rng.random, self.samples), "element": like_data(rng.random)}
        labels, gain = rng.integers(3, size=(2, rows)), array(rng.standard_normal, rows)
        return Arrays(
            real,
            fake,
            alphas[self.alpha],
            mask=None if self.mask is None else like_data(lambda s: rng.integers(4, size=s) / 2, self.mask),
            args=(labels[0],) if "args" in self.extras else (),
            fake_args=(labels[1],) if "fake_args" in self.extras else None,
            kwargs={"gain": gain} if "kwargs" in self.extras else {},
        )


def described(kind):
    return Kind.named(kind) if isinstance(kind, str) else kind


def _kind(draw, names, pack, rank, generated):
    """A name, or a `Kind` with the same points and term and generated numbers."""
    name = pick(draw, *names)
    if name is None:
        return None
    if not (generated and pick(draw, False, True)):
        return name if pack == 1 else Kind.named(name, pack=pack)
    kind = Kind.named(name, pack=pack)
    if kind.term in ("difference", "one-sided") or kind.points != "near-real":
        kind = dataclasses.replace(kind, points=pick(draw, kind.points, "between", "real", "fake", "both"))
    axes = None
    if rank and kind.term != "difference" and pick(draw, True, False):
        chosen = draw(st.lists(st.integers(1, rank - 1), min_size=1, unique=True))
        axes = tuple(axis - pick(draw, 0, rank) for axis in chosen)
    return dataclasses.replace(
        kind,
        power=pick(draw, 2, 1, 1.5, 3, 4),
        target=pick(draw, 0.25, 0, 1),
        eps=pick(draw, 0, 1e-12, 0.01),
        noise=pick(draw, None, 0.2),
        axes=axes,
    )


@st.composite
def problems(
    draw,
    *,
    palette=PLAIN,
    each=(),
    ranks=(4, 2, 3, 5),
    heads=HEADS,
    kinds=NAMES,
    generated_kinds=True,
    losses=(None,),
    packs=(1, 1, 1, 2),
    **fixed,
):
    """The other keywords fix fields of the `Problem`."""

    def choose(field, *choices):
        return fixed[field] if field in fixed else pick(draw, *choices)

    reduction, tree = choose("reduction", "mean", "mean", "none"), choose("tree", False, False, True)
    if reduction == "none":
        kinds = [name for name in kinds if name != "max-gp"]
        losses = [loss for loss in losses if not callable(loss)]
    loss = pick(draw, *losses)
    kinds = [name for name in kinds if name or loss]
    pack = 1 if None in kinds and pick(draw, True, False) else pick(draw, *packs)
    kinds = [name for name in kinds if name or pack == 1]
    shape = (pack * pick(draw, 3, 1, 2, 4, 5), *draw(sample_shapes(ranks)))
    seed = draw(SEEDS)
    masks = (None, None, shape, shape[1:], (shape[0], 1, *shape[2:]))
    problem = Problem(
        critic=critic_of(bodies_around(draw, shape, palette, each), shape, pick(draw, *heads), pack, seed),
        shape=shape,
        seed=seed,
        kind=_kind(draw, kinds, pack, None if tree else len(shape), generated_kinds),
        loss=loss,
        tree=tree,
        key=draw(st.integers(0, 2**63 - 1)),
        alpha=choose("alpha", None, "sample", "element"),
        mask=choose("mask", *masks),
        extras=choose("extras", (), (), ("args",), ("kwargs",), ("args", "fake_args", "kwargs")),
        weight=choose("weight", 2.5, 1.0, 10.0),
        weight_is_array=choose("weight_is_array", False, False, True),
        reduction=reduction,
        detach=choose("detach", True, True, False),
        method=choose("method", "batch", "batch", "vmap"),
        chunk_size=choose("chunk_size", None, None, 1, 2, 3),
        spelling=choose("spelling", "module", "dict", "function", "module as params", "closure"),
        large=choose("large", True, False),
    )
    # One number has no standard deviation, which tests/core/test_bad_input.py covers.
    assume(max(shape) > 1 or getattr(problem.kind, "points", problem.kind) not in ("dragan", "near-real"))
    return problem
