"""Gradient penalties (WGAN-GP, R1 and their family) as one pure call, for PyTorch and JAX."""

from purepen import autograd
from purepen._api import (
    critic_loss,
    crosscheck,
    gradient_loss,
    input_gradients,
    path_length,
    penalty,
    per_sample_grads,
    value_and_grad,
)
from purepen._core.errors import UnsupportedCritic
from purepen._core.kinds import Kind
from purepen._core.report import Report
from purepen._core.stats import Stats

__version__ = "0.2.0"

__all__ = [
    "Kind",
    "Report",
    "Stats",
    "UnsupportedCritic",
    "__version__",
    "autograd",
    "critic_loss",
    "crosscheck",
    "gradient_loss",
    "input_gradients",
    "path_length",
    "penalty",
    "per_sample_grads",
    "value_and_grad",
]
