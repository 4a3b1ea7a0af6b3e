"""Share a device between torch and JAX."""

import functools
import os

import jax
import torch
from torch import Tensor

from purepen._jax.arrays import from_torch
from purepen._torch import arrays as xp

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@functools.cache
def start_jax() -> None:
    """Left to itself, JAX takes three quarters of a GPU when it starts, and torch then runs out."""
    if _PREALLOCATE not in os.environ:
        os.environ[_PREALLOCATE] = "false"
        try:
            jax.devices()
        finally:
            del os.environ[_PREALLOCATE]


def to_jax(tensor: Tensor) -> jax.Array:
    """The tensor as a JAX array. Half precision becomes float32, and float64 stays even without x64."""
    with jax.enable_x64(True):
        return from_torch(xp.widen(tensor.detach()), copy=False)


def to_torch(array: jax.Array) -> Tensor:
    """A copy, since the caller may change it in place and JAX may return one buffer twice."""
    return torch.from_dlpack(array).clone()
