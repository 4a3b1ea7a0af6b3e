"""Functions of one 4 × 6 array that between them reach every translation, with its awkward parameters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.scipy import special

INDICES = np.array([3, 0, 3, 7, -1, -9])


def unit(x):
    return jnp.tanh(x) * 0.9


def positive(x):
    return 1.5 + unit(x)


def image(x):
    """Two samples of 4 × 3 pixels and 4 channels."""
    return jnp.sin(x.reshape(2, 4, 3, 1) * np.arange(1, 5))


def convolution(kernel, *args, layout=("NHWC", "HWIO", "NHWC"), data=image, **options):
    def case(x):
        weight = jnp.cos(jnp.resize(x, kernel) + np.arange(np.prod(kernel)).reshape(kernel))
        return lax.conv_general_dilated(data(x), weight, *args, dimension_numbers=layout, **options)

    return case


def windows(start, join, *args):
    return lambda x: lax.reduce_window(image(x), start, join, *args)


def scattered(how, **options):
    return lambda x: getattr(x.at[INDICES[:4], INDICES[2:]], how)(x[:, 0] ** 2, **options)


def complex_of(x):
    return lax.complex(x[:2], x[2:])


def ties(x):
    """Whole numbers, which meet kinks and each other, with a slope and a curvature."""
    off = x - lax.stop_gradient(x)
    return jnp.round(x) + off + off**2


def default_sharding():
    with jax.core.eval_context():
        return jnp.ones(()).sharding


def scan(**options):
    def case(x):
        def step(carry, row):
            return (jnp.tanh(carry[0] * row + x[0]), carry[1] + 1), carry[0] * carry[1]

        (last, _), steps = lax.scan(step, (jnp.ones(6), 1), x, **options)
        return last + steps

    return case


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * x**2 * g,))


def each(names, use):
    """A case for each of these functions of `lax`."""
    return {name: functools.partial(use, getattr(lax, name)) for name in names.split()}


ELEMENTWISE = {
    **each("exp exp2 expm1 sin cos sinh cosh tanh asinh atan cbrt", lambda f, x: f(x)),
    **each("erf erfc logistic square neg abs bessel_i0e bessel_i1e", lambda f, x: f(x)),
    **each("tan asin acos atanh log1p erf_inv", lambda f, x: f(unit(x))),
    **each("log sqrt rsqrt acosh lgamma digamma", lambda f, x: f(1 + positive(x))),
    **each("add sub mul div rem atan2 max min", lambda f, x: f(x[:2], x[2:])),
    **each("sign floor ceil round stop_gradient", lambda f, x: f(x) * x),
    **each("eq ne lt le gt ge", lambda f, x: jnp.where(f(ties(x), 0.0), x, x**2)),
    "logic": lambda x: jnp.where(((x > 0) & (x < 1)) ^ (~(x > -1) | ~jnp.isfinite(x)), x, x**2),
    "powers": lambda x: positive(x) ** x + x**3 + x**-2 + positive(x) ** 1.5 + 2.0**x + x**0,
    "a power at zero": lambda x: ties(x) ** 2.0,
    "clamp": lambda x: lax.clamp(-positive(x[0]) / 2, x[1], positive(x[2]) / 2),
    "select of three": lambda x: lax.select_n(np.arange(24, dtype=np.int32).reshape(4, 6) % 3, x, x**2, -x),
    "casts": lambda x: (3 * x).astype(jnp.int32) * x + x.astype(bool) * (x + 1j).astype(jnp.complex128).real,
    "complex": lambda x: jnp.abs(z := jnp.exp(complex_of(x))) + (z.conj() * complex_of(x)).imag + z.real,
    "identities": lambda x: lax.optimization_barrier(jax.device_put(checkpoint_name(jnp.copy(x), "x"))),
    "a sharding": lambda x: lax.with_sharding_constraint(x, default_sharding()),
    "full precision": lambda x: lax.reduce_precision(x, 11, 52),
    "a gradient inside": lambda x: jax.grad(lambda x: (jnp.sin(x) * x).sum())(x),
    "special functions": lambda x: (
        special.logit(positive(x) / 3) + special.xlogy(x, positive(x)) + special.ndtr(x)
    ),
}
AT_KINKS = {
    f"{name} at ties": lambda x, f=function: f(ties(x))
    for name, function in {
        **{name: getattr(jax.nn, name) for name in ("relu", "leaky_relu", "softplus", "elu", "selu", "celu")},
        **{
            name: getattr(jax.nn, name)
            for name in ("hard_tanh", "log_sigmoid", "mish", "soft_sign", "softmax")
        },
        "relu6": lambda x: jax.nn.relu6(3 * x + 3),
        "hard_silu": lambda x: jax.nn.hard_silu(3 * x),
        "logaddexp": lambda x: jnp.logaddexp(x[:2], x[2:]),
        "abs": jnp.abs,
        "maximum": lambda x: jnp.maximum(x[:2], x[2:]) * jnp.minimum(x[:2], 1),
        "clip": lambda x: jnp.clip(x, -1, 1) + lax.clamp(-1.0, x, 1.0),
        "max": lambda x: x.max(1) * x.min(1),
        "max pool": lambda x: lax.reduce_window(x, -np.inf, lax.max, (3, 2), (1, 2), "SAME"),
        "top_k": lambda x: lax.top_k(x, 3)[0] * jnp.sort(x)[:, :3],
        "prod": lambda x: x.prod(0),
    }.items()
}
SHAPES = {
    "broadcasts": lambda x: (
        x[:, None] * x[None, :, :1] + jnp.arange(6) + lax.broadcasted_iota(float, (4, 4, 1), 1)
    ),
    "reshapes": lambda x: lax.reshape(x, (3, 8), (1, 0))[None].squeeze(0).T[::-1],
    "joins": lambda x: jnp.concatenate([*jnp.split(x, [1, 3], 1)[::-1], jnp.stack(jnp.unstack(x)[::-1])], 1),
    "tile": lambda x: lax.tile(x, (2, 3)),
    "slices": lambda x: lax.slice(x, (1, 0), (4, 5), (2, 3)),
    "pad": lambda x: lax.pad(x, 0.5, [(2, -1, 1), (-7, 9, 0)]) + lax.pad(x, x[0, 0], [(-1, 2, 1), (1, 1, 0)]),
    "padding modes": lambda x: sum(jnp.pad(x, 2, mode) for mode in ("reflect", "wrap", "edge", "symmetric")),
    "resize": lambda x: sum(jax.image.resize(x, (7, 3), how) for how in ("nearest", "linear", "cubic")),
}
REDUCTIONS = {
    "over axes": lambda x: x.sum(1) * x.max() + x.min(1) * image(x).prod((0, 2, 3)) + x.sum(()).mean(),
    "over a named axis": lambda x: jax.vmap(lambda row: row * lax.pmean(row**2, "i"), axis_name="i")(x),
    "window sum": windows(0.0, lax.add, (1, 3, 2, 1), (1, 2, 1, 2), "SAME"),
    "window max": windows(-np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
    "window min": windows(np.inf, lax.min, (1, 3, 2, 1), (1, 1, 2, 1), [(0, 0), (2, 1), (0, 1), (0, 0)]),
    "dilated windows": windows(0.0, lax.add, (1, 2, 2, 1), (1,) * 4, "VALID", (1, 2, 1, 1), (1, 3, 2, 1)),
    **each("cumsum cumprod cummax cummin cumlogsumexp", lambda f, x: f(x, 1) * f(x, 0, reverse=True)),
    "sort by two keys": lambda x: jnp.stack(lax.sort((jnp.round(x), x**2, x), 1, num_keys=2)),
    "top_k": lambda x: (found := lax.top_k(x, 2))[0] * found[1],
    "argmax": lambda x: x[:, x.argmax(1)],
}
INDEXING = {
    "dynamic slices": lambda x: lax.dynamic_update_slice(
        x, lax.dynamic_slice(x, (3, 1), (2, 3)) ** 2, (1, 5)
    ),
    "take": lambda x: x.at[INDICES].get(mode="fill", fill_value=0.5) * x.at[INDICES].get(mode="clip"),
    "unsigned indices": lambda x: x[np.uint32([1, 1, 2])],
    "unsigned words from floats": lambda x: x * ((x * 200).astype(jnp.uint8) >> 6),
    "floats beyond an integer's range": lambda x: x * (x * 200).astype(jnp.int8) / 100,
    "unsigned words in a sort": lambda x: jnp.multiply(*lax.sort((x[0], jnp.arange(6, dtype=jnp.uint32)))),
    "unsigned words in a loop": lambda x: jnp.multiply(
        *lax.scan(lambda n, row: (n * 5 + 3, (row[n % 6], n)), jnp.uint8(1), x)[1]
    ),
    "a shuffle": lambda x: jax.random.permutation(jax.random.key(0), x.ravel()),
    "two indices apart": lambda x: image(x)[INDICES[:2] % 2, 1:3, np.array([[2], [0]])],
    "along an axis": lambda x: jnp.take_along_axis(x, x.argsort(1)[:, :4], 1),
    "batched slices": lambda x: jax.vmap(lambda row, n: lax.dynamic_slice(row, (n,), (3,)))(x, INDICES[:4]),
    "batched updates": lambda x: jax.vmap(lambda row, n: row.at[n].add(row[0] ** 2))(x, INDICES[:4]),
    **{f"scatter {how}": scattered(how) for how in ("add", "subtract", "max", "min")},
    "scatter, clipped": scattered("add", mode="clip"),
    # Which of two writes to a row wins is not defined, so they are equal.
    "scatter set": lambda x: x.at[INDICES[:4]].set(x[np.array([1, 2, 1, 0])] ** 2),
    "scatter multiply": lambda x: x.at[INDICES[:2], 1:].multiply(x[1:3, :5], unique_indices=True),
    "segments": lambda x: jax.ops.segment_sum(x, INDICES[:4], 5),
}
LINEAR = {
    "products": lambda x: jnp.einsum("abcd,edfb->dafce", image(x), image(x**2)).sum() * x @ x.T + x[0] @ x[1],
    "outer and mixed": lambda x: (
        jnp.outer(x[0], x[1]) @ np.arange(6) + lax.dot_general(x[0], x[1], (((), ()), ((0,), (0,))))
    ),
    "convolution": convolution((3, 2, 4, 3), (2, 1), "SAME"),
    "grouped, dilated": convolution(
        (2, 2, 2, 4), (1, 1), [(2, 1), (-1, 3)], (1, 1), (2, 1), feature_group_count=2
    ),
    "transposed": convolution((3, 3, 4, 2), (1, 1), [(2, 2), (1, 2)], (2, 3)),
    "grouped batch": convolution((2, 2, 4, 4), (1, 1), "VALID", batch_group_count=2),
    "other layouts": convolution((2, 3, 2, 2), (1, 2), "SAME", layout=("CHNW", "WOIH", "HCWN")),
    "in one dimension": convolution((3, 2, 2), (2,), "SAME", layout=None, data=lambda x: x.reshape(2, 2, 6)),
    "in three": convolution(
        (2, 1, 2, 2, 2), (1, 2, 1), "SAME", layout=None, data=lambda x: image(x)[:, None]
    ),
    "fft": lambda x: jnp.abs(jnp.fft.ifft2(jnp.fft.fft(complex_of(x)) ** 2)),
    "rfft": lambda x: (
        jnp.fft.irfft2(jnp.fft.rfft2(x[:, :5]) ** 2, (4, 5)) * jnp.fft.irfft(jnp.fft.rfft(x) ** 2)[:, :5]
    ),
}
CONTROL = {
    "scan": scan(),
    "scan backwards": scan(reverse=True, unroll=2),
    "cond": lambda x: (
        lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x)
        * lax.switch(x.argmax() % 3, [jnp.exp, lax.neg, lax.square], x)
    ),
    "checkpoint": jax.checkpoint(lambda x: jnp.sin(x) * x),
    "custom_vjp": cube,
    "random numbers": lambda x: x * jax.random.normal(jax.random.key(0), x.shape),
    "keys in a loop": lambda x: lax.map(
        lambda pair: pair[0] * jax.random.bernoulli(pair[1], 0.5, (6,)),
        (x, jax.random.split(jax.random.key(1), 4)),
    ),
    "attention": lambda x: jax.nn.softmax(x @ x.T, where=np.tri(4, dtype=bool)) @ jax.nn.standardize(x),
}
CASES = ELEMENTWISE | AT_KINKS | SHAPES | REDUCTIONS | INDEXING | LINEAR | CONTROL
