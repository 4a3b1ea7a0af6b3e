"""What a penalty is: where the gradient is taken, and what is made of its norm."""

import dataclasses
import difflib
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any, Literal, get_args

from purepen._core.frameworks import describe

Points = Literal["between", "real", "fake", "both", "near-real"]
Term = Literal["two-sided", "one-sided", "max", "difference"]
KindName = Literal[
    "wgan-gp",
    "wgan-lp",
    "linear-lp",
    "zero-gp",
    "wgan-div",
    "max-gp",
    "r1",
    "r2",
    "r1+r2",
    "dragan",
    "approx-r1",
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kind:
    """A gradient penalty, described. The defaults are WGAN-GP.

    With `g` one sample's input gradient, its norm is `n = sqrt(sum(g**2) + eps)`.

    Attributes:
        points: Where the gradient is taken. `"between"`: `alpha * real + (1 - alpha) * fake`.
            `"real"`, `"fake"`, or `"both"` (the two penalties are added).
            `"near-real"`: `real + alpha * noise * std(real) * U[0, 1]`.
        term: `"two-sided"`: `|n - target| ** power`. `"one-sided"`: `max(0, n - target) ** power`.
            `"max"`: the batch's largest two-sided term. `"difference"`: two-sided, with
            `|D(x + noise * N(0, 1)) - D(x)| / noise` in place of `n`, which needs no second derivative.
        power: The exponent of the term, at least 1.
        noise: The noise scale of `"near-real"` (default 0.5) or `"difference"` (default 0.01).
        per_score: For `"difference"`, `n²` is the mean over a sample's scores of each one's squared
            difference, and not the squared difference of their sum.
        target: The norm at which the penalty is zero.
        eps: Added inside the root.
        axes: The data's axes that the norm covers; the term is averaged over the others.
            `None` is every axis but the batch.
        pack: How many consecutive rows count as one sample.

    >>> Kind(points="real", target=0) == Kind.named("r1")
    True
    >>> Kind.named("WGAN_GP", pack=10).pack
    10
    """

    points: Points = "between"
    term: Term = "two-sided"
    power: float = 2
    noise: float | None = None
    per_score: bool = False
    target: float = 1.0
    eps: float = 0.0
    axes: int | tuple[int, ...] | None = None
    pack: int = 1

    def __post_init__(self) -> None:
        check_choice("Kind's points", self.points, get_args(Points))
        check_choice("Kind's term", self.term, get_args(Term))
        for name, least in (("power", 1), ("target", 0), ("eps", 0)):
            _check_number(name, getattr(self, name), least)
        check_count("Kind's pack", self.pack)
        if self.noise is not None:
            _check_number("noise", self.noise, 0)
        if not isinstance(self.per_score, bool):
            raise TypeError(f"Kind's per_score must be True or False; got {describe(self.per_score)}.")
        if self.per_score and self.term != "difference":
            raise ValueError(
                'Kind(per_score=True) is for term="difference", as in approx-r1. An exact gradient is that '
                f"of a sample's summed scores; got {self}."
            )
        if self.axes is not None:
            object.__setattr__(self, "axes", _checked_axes(self.axes))
        if self.term == "difference" and (self.points == "near-real" or self.axes or self.noise == 0):
            raise ValueError(
                'Kind(term="difference") takes no gradient and divides by its noise, so it needs noise > 0, '
                f'axes=None and points other than "near-real"; got {self}.'
            )

    @staticmethod
    def named(name: KindName | str, **changes: Any) -> "Kind":
        """The kind called `name` (any letter case, `_` for `-`), with some fields changed."""
        kind = KINDS[check_name("kind", name, KINDS)]
        return dataclasses.replace(kind, **changes) if changes else kind

    @property
    def noise_scale(self) -> float:
        if self.noise is not None:
            return self.noise
        return 0.01 if self.term == "difference" else 0.5


def as_kind(kind: object) -> Kind:
    if isinstance(kind, str):
        return Kind.named(kind)
    if not isinstance(kind, Kind):
        raise TypeError(f'kind must be a name such as "wgan-gp", or a Kind; got {describe(kind)}.')
    return kind


def check_choice(argument: str, value: object, choices: Collection[str]) -> None:
    if isinstance(value, str) and value in choices:
        return
    listed = ", ".join(map(repr, choices))
    if not isinstance(value, str):
        raise TypeError(f"{argument} must be one of {listed}; got {value!r} of type {type(value).__name__}.")
    shuffled = [choice for choice in choices if sorted(choice) == sorted(value)]
    nearest = shuffled or difflib.get_close_matches(value, choices, n=1, cutoff=0.4)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"{argument} must be one of {listed}; got {value!r}.{hint}")


def check_name(argument: str, value: object, choices: Collection[str]) -> str:
    """`value` as `choices` spells it, forgiving letter case and `_` for `-`."""
    name = value.lower().replace("_", "-") if isinstance(value, str) else value
    check_choice(argument, name, choices)
    return str(name)


def check_count(argument: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{argument} must be a positive int; got {value!r} of type {type(value).__name__}.")
    if int(value) < 1:
        raise ValueError(f"{argument} must be a positive int; got {value}.")


def _check_number(field: str, value: object, least: float) -> None:
    if not isinstance(value, Real):
        raise TypeError(f"Kind's {field} must be a Python number; got {value!r}.")
    if not least <= float(value) < math.inf:
        raise ValueError(f"Kind's {field} must be finite and at least {least}; got {value!r}.")


def _checked_axes(given: object) -> tuple[int, ...]:
    axes = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(axis, Integral) for axis in axes):
        raise TypeError(f"Kind's axes must be an int, a tuple of ints or None; got {given!r}.")
    if not axes or 0 in axes:
        raise ValueError(
            f"Kind's axes must name at least one axis, and not the batch axis 0; got {given!r}. "
            "To take one norm over several rows, use pack."
        )
    return tuple(map(int, axes))


KINDS = {
    "wgan-gp": Kind(),
    "wgan-lp": Kind(term="one-sided"),
    "linear-lp": Kind(term="one-sided", power=1),
    "zero-gp": Kind(target=0),
    "wgan-div": Kind(target=0, power=6),
    "max-gp": Kind(term="max", target=0),
    "r1": Kind(points="real", target=0),
    "r2": Kind(points="fake", target=0),
    "r1+r2": Kind(points="both", target=0),
    "dragan": Kind(points="near-real"),
    "approx-r1": Kind(points="real", term="difference", target=0),
}
