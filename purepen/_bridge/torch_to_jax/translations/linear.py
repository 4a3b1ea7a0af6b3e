"""Matrix products and distances."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from purepen._bridge.torch_to_jax.translations.reductions import norm
from purepen._bridge.torch_to_jax.translations.table import Array, Ints, Out, translates


@translates("mm", "bmm", "mv", "dot")
def matmul(out: Out, x: Array, y: Array, *_: object) -> Array:
    return x @ y


@translates("addmm", "baddbmm", "addmv", "_sparse_addmm")
def add_matmul(out: Out, bias: Array, x: Array, y: Array, beta: float, alpha: float) -> Array:
    product = x @ y if alpha == 1 else alpha * (x @ y)
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


@translates("dist")
def dist(out: Out, x: Array, y: Array, p: float) -> Array:
    return norm((x - y).ravel(), p, (0,))


@translates("_trilinear")
def trilinear(out: Out, a: Array, b: Array, c: Array, *axes: Any) -> Array:
    """What `nn.Bilinear` runs: each operand lacks some axes of the product, and some are summed."""
    missing: tuple[Ints, ...] = axes[:4]
    rank = a.ndim + len(missing[0])
    of_a, of_b, of_c, kept = ([n for n in range(rank) if n not in {d % rank for d in m}] for m in missing)
    return jnp.einsum(a, of_a, b, of_b, c, of_c, kept)


@translates("_cdist_forward")
def cdist(out: Out, x: Array, y: Array, p: float, *_: object) -> Array:
    return norm(x[..., :, None, :] - y[..., None, :, :], p, (-1,))


@translates("_euclidean_dist")
def euclidean_dist(out: Out, x: Array, y: Array) -> Array:
    """The same distances by a matrix product, as torch takes them for many rows."""
    squares = (x * x).sum(-1)[..., :, None] + (y * y).sum(-1)[..., None, :] - 2 * x @ y.mT
    return jnp.where(squares <= 0, 0, jnp.sqrt(jnp.where(squares <= 0, 1, squares)))


@translates("_pdist_forward")
def pdist(out: Out, x: Array, p: float) -> Array:
    rows, columns = np.triu_indices(len(x), 1)
    return norm(x[rows] - x[columns], p, (-1,))
