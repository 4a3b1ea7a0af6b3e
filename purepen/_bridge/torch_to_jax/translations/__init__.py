"""ATen ops written in JAX, a module for each family. `table.translates` says how to add one."""

from purepen._bridge.torch_to_jax.translations import (
    activations,
    arithmetic,
    attention,
    convolution,
    factorisations,
    fourier,
    indexing,
    linear,
    memory,
    normalisation,
    padding,
    pooling,
    recurrent,
    reductions,
    resizing,
    sampling,
    shapes,
)
from purepen._bridge.torch_to_jax.translations.table import TABLE, Out, Translation

FAMILIES = (
    *(activations, arithmetic, attention, convolution, factorisations, fourier, indexing, linear, memory),
    *(normalisation, padding, pooling, recurrent, reductions, resizing, sampling, shapes),
)

__all__ = ["TABLE", "Out", "Translation"]
