"""Call Python from a traced JAX computation, on arrays of any dtype."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxlib.xla_client import make_cpu_client

from purepen._core.arrays import Tree


def called_back(
    fn: Callable[[Sequence[Array]], list[Array]], inputs: Sequence[Array], results: Sequence[Tree]
) -> list[Array]:
    """`fn(inputs)`, whose results have the shapes and dtypes of `results`.

    The arrays travel as bytes. The callback's thread may not share the caller's `enable_x64`, and JAX would
    round them on the way.
    """
    given = [jax.typeof(array) for array in inputs]

    def on_host(*parts: Array) -> list[np.ndarray]:
        with jax.enable_x64(True), jax.default_device(_own_device()):
            found = fn([_from_bytes(np.asarray(part), like) for part, like in zip(parts, given, strict=True)])
            return [_as_bytes(array if _is_key(array) else np.asarray(array)) for array in found]

    sizes = jax.eval_shape(lambda *arrays: list(map(_as_bytes, arrays)), *results)
    parts = [_as_bytes(jnp.asarray(array)) for array in inputs]
    found = jax.pure_callback(on_host, sizes, *parts, vmap_method="sequential")
    return [_from_bytes(part, like) for part, like in zip(found, results, strict=True)]


@functools.cache
def _own_device() -> Tree:
    """A CPU with its own queue. JAX's may be full of computations that wait for the callback."""
    client: Tree = make_cpu_client(asynchronous=False)
    return client.local_devices()[0]


def _is_key(array: Tree) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _as_bytes(array: Tree) -> Tree:
    return (jax.random.key_data(array) if _is_key(array) else array).ravel().view(np.uint8)


def _from_bytes(part: Tree, like: Tree) -> Array:
    if not _is_key(like):
        return part.view(like.dtype).reshape(like.shape)
    words = part.view(np.uint32).reshape(jax.eval_shape(jax.random.key_data, like).shape)
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
