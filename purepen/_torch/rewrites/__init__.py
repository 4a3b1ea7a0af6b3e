"""Ops that torch cannot differentiate twice, or under ``vmap``, spelled again in ops that it can.

A key is a function as ``__torch_function__`` receives it. Its rewrite takes the same arguments and gives
the same value and first derivative, or returns ``NotImplemented`` to leave the call to torch: where the
native op is already right, and where it would reject the arguments.
"""

from . import (
    activations,
    cells,
    ctc,
    determinants,
    distances,
    embeddings,
    margins,
    norms,
    packing,
    pooling,
    products,
    quantization,
    recurrent,
    resampling,
    sampling,
    segments,
    singularities,
    spread,
)
from .common import Table

REWRITES: Table = {
    **activations.REWRITES,
    **cells.REWRITES,
    **ctc.REWRITES,
    **determinants.REWRITES,
    **distances.REWRITES,
    **embeddings.REWRITES,
    **margins.REWRITES,
    **norms.REWRITES,
    **packing.REWRITES,
    **pooling.REWRITES,
    **products.REWRITES,
    **quantization.REWRITES,
    **recurrent.REWRITES,
    **resampling.REWRITES,
    **sampling.REWRITES,
    **segments.REWRITES,
    **singularities.REWRITES,
    **spread.REWRITES,
}

FIRST_ORDER: Table = {**embeddings.FIRST_ORDER, **recurrent.FIRST_ORDER, **resampling.FIRST_ORDER}
"""What a pass needs that is differentiated only once."""
