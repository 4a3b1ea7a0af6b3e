"""The named adversarial losses, element by element, as functions of the real and the fake scores.

Each gives the terms whose means are added. Real and fake batches may differ in size unless a term pairs
them.
"""

from collections.abc import Callable
from typing import Literal

from purepen._core.arrays import Array, Arrays

LossName = Literal["wasserstein", "logistic", "hinge", "least-squares", "relativistic", "non-saturating"]

LOSSES: dict[str, Callable[[Arrays, Array, Array], tuple[Array, ...]]] = {
    "wasserstein": lambda xp, real, fake: (-real, fake),
    "logistic": lambda xp, real, fake: (xp.softplus(-real), xp.softplus(fake)),
    "hinge": lambda xp, real, fake: (xp.relu(1 - real), xp.relu(1 + fake)),
    "least-squares": lambda xp, real, fake: ((real - 1) ** 2, fake**2),
    "relativistic": lambda xp, real, fake: (xp.softplus(fake - real),),
}
LOSSES["non-saturating"] = LOSSES["logistic"]
