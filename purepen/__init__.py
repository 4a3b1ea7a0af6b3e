"""Gradient penalties (WGAN-GP, R1 and their family) as one pure call, for PyTorch and JAX."""

from purepen._api import (
    critic_loss,
    crosscheck,
    input_gradients,
    path_length,
    penalty,
    per_sample_grads,
    value_and_grad,
)
from purepen._kinds import Kind

__all__ = [
    "Kind",
    "critic_loss",
    "crosscheck",
    "input_gradients",
    "path_length",
    "penalty",
    "per_sample_grads",
    "value_and_grad",
]
