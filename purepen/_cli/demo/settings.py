"""What the two backends' GANs have in common."""

from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]

BATCH = 64
LATENT = 16
CRITIC_STEPS = 3
SLOPE = 0.2
LEARNING_RATE = 2e-3
"""Adam's, at the first step. It falls linearly to zero."""
BETAS = (0.5, 0.9)


class Objective(NamedTuple):
    loss: Literal["wasserstein", "logistic", "relativistic"]
    weight: float


OBJECTIVES = {
    "wgan-gp": Objective("wasserstein", 10.0),
    "wgan-lp": Objective("wasserstein", 10.0),
    "linear-lp": Objective("wasserstein", 10.0),
    "zero-gp": Objective("logistic", 0.5),
    "wgan-div": Objective("wasserstein", 2.0),
    "max-gp": Objective("logistic", 0.2),
    "r1": Objective("logistic", 0.5),
    "r2": Objective("logistic", 0.5),
    "r1+r2": Objective("relativistic", 0.25),
    "dragan": Objective("logistic", 1.0),
    "approx-r1": Objective("logistic", 0.5),
}
"""The loss that each kind is usually paired with, and a weight that suits 8 × 8 images."""


class Settings(NamedTuple):
    backend: str
    kind: str
    steps: int
    seed: int
    device: str

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.kind]


class Gan(Protocol):
    """Images are `(batch, 8, 8)`, from -1 to 1."""

    def step(self, reals: Floats, latents: Floats) -> Floats:
        """Update the critic on each of `CRITIC_STEPS` batches, then the generator on one more of latents.

        Returns the gradient norms at the critic's last update.
        """

    def generate(self, latents: Floats) -> Floats: ...

    def device_bytes(self) -> int | None:
        """The memory in use on an accelerator; None on a CPU."""
