"""Inverses and spectra, as Lipschitz-constrained layers use them."""

import jax.numpy as jnp
from jax.scipy import linalg

from purepen._bridge.torch_to_jax.translations.table import Array, Out, translates


@translates("linalg_inv_ex")
def inverse(out: Out, x: Array, *_: object) -> Array:
    return jnp.linalg.inv(x)


@translates("_linalg_solve_ex")
def solve(out: Out, a: Array, b: Array, left: bool, *_: object) -> Array:
    if len(out.shape) < a.ndim:
        return jnp.linalg.solve(a, b[..., None])[..., 0]
    return jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT


@translates("_linalg_slogdet")
def slogdet(out: Out, x: Array) -> tuple[Array, Array]:
    sign, logarithm = jnp.linalg.slogdet(x)
    return sign, logarithm


@translates("linalg_matrix_exp")
def matrix_exp(out: Out, x: Array) -> Array:
    return linalg.expm(x)


@translates("_linalg_svd")
def singular_values(out: Out, x: Array, *_: object) -> tuple[None, Array]:
    """The singular vectors are left out: their signs need not be torch's."""
    return None, jnp.linalg.svd(x, compute_uv=False)
