"""Fourier transforms and complex numbers."""

import math

import jax.numpy as jnp
from jax import lax

from purepen._bridge.torch_to_jax.translations.table import Array, Ints, Out, translates


def _scale(shape: Ints, dims: Ints, normalisation: int) -> float:
    """ATen's codes 0, 1 and 2 divide by 1, by the root of the signal's size, and by its size."""
    return math.prod(shape[dim] for dim in dims) ** (-normalisation / 2)


@translates("_fft_c2c")
def fft(out: Out, x: Array, dims: Ints, normalisation: int, forward: bool) -> Array:
    scale = _scale(x.shape, dims, normalisation)
    for dim in dims:
        x = jnp.fft.fft(x, axis=dim) if forward else jnp.fft.ifft(x, axis=dim, norm="forward")
    return x * scale


@translates("_fft_r2c")
def real_fft(out: Out, x: Array, dims: Ints, normalisation: int, onesided: bool) -> Array:
    last = (jnp.fft.rfft if onesided else jnp.fft.fft)(x, axis=dims[-1])
    return fft(out, last, dims[:-1], 0, True) * _scale(x.shape, dims, normalisation)


@translates("_fft_c2r")
def inverse_real_fft(out: Out, x: Array, dims: Ints, normalisation: int, size: int) -> Array:
    signal = jnp.fft.irfft(fft(out, x, dims[:-1], 0, False), size, dims[-1], norm="forward")
    return signal * _scale(out.shape, dims, normalisation)


@translates("view_as_real")
def view_as_real(out: Out, x: Array) -> Array:
    return jnp.stack([x.real, x.imag], -1)


@translates("view_as_complex")
def view_as_complex(out: Out, x: Array) -> Array:
    return lax.complex(x[..., 0], x[..., 1])


@translates("complex")
def complex_(out: Out, real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@translates("polar")
def polar(out: Out, radius: Array, angle: Array) -> Array:
    return complex_(out, radius * jnp.cos(angle), radius * jnp.sin(angle))


@translates("angle")
def angle(out: Out, x: Array) -> Array:
    return jnp.angle(jnp.where(x == 0, 1, x))


@translates("_conj", "_conj_physical")
def conj(out: Out, x: Array) -> Array:
    return x.conj()


@translates("_neg_view")
def negated_view(out: Out, x: Array) -> Array:
    return -x
