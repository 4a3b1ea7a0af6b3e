"""`purepen._core.arrays.Arrays`, in JAX."""

import secrets
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from purepen._core.arrays import Device, DType, Tree
from purepen._core.errors import MissingExtra, install_command
from purepen._core.frameworks import is_instance, is_jax_key
from purepen._core.options import Key
from purepen._core.random import words_of
from purepen._core.trees import Skeleton

broadcast_to = jnp.broadcast_to
concatenate = jnp.concatenate
constant = jax.lax.stop_gradient
cos = jnp.cos
flatten = jax.tree.flatten
log = jnp.log
relu = jax.nn.relu
softplus = jax.nn.softplus
sqrt = jnp.sqrt
tree_map = jax.tree.map
unflatten = jax.tree.unflatten
where = jnp.where
zeros_like = jnp.zeros_like

_NEVER_ROUNDED = ("real", "fake", "x", "latents", "params")

jax.tree_util.register_static(Skeleton)


def amax(array: Array) -> Array:
    """`jnp.max`, whose own gradient is lost if XLA computes the array twice and rounds it in two ways."""
    is_largest = (array == array.max()) | (jnp.arange(array.size).reshape(array.shape) == array.argmax())
    return jnp.where(is_largest, array, 0).sum() / is_largest.sum(dtype=jnp.int32).astype(array.dtype)


def convert(argument: str, array: Tree, device: Device) -> Array:
    if isinstance(array, Array):
        return array
    if str(array.dtype).endswith("float64") and argument in _NEVER_ROUNDED and not keeps_float64():
        raise TypeError(
            f"{argument} is float64, which JAX would round to float32 because x64 is off. Cast it yourself, "
            'or call jax.config.update("jax_enable_x64", True).'
        )
    if isinstance(array, np.ndarray | np.generic):
        if array.dtype.kind in "OSUMm":
            raise TypeError(f"{argument} must hold numbers; got dtype {array.dtype}. Encode it first.")
        return jnp.asarray(array)
    if array.is_cuda:
        return from_torch(array, copy=True)
    # By DLPack it would be committed to the CPU, and take the critic there with it.
    host = array.detach().resolve_conj().resolve_neg().cpu()
    if str(host.dtype) == "torch.bfloat16":
        return jnp.array(host.view(sys.modules["torch"].int16).numpy().view(jnp.bfloat16))
    return jnp.array(host.numpy())


def from_torch(tensor: Tree, *, copy: bool) -> Array:
    """A tensor as a JAX array, by DLPack, which needs dense strides. Without `copy` they may share memory."""
    if tensor.is_cuda:
        require_cuda()
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
    # On a GPU, XLA needs aligned memory; and JAX takes pinned host memory for the GPU's.
    if copy or dense.stride(0) != 1 or dense.data_ptr() % 64 or (dense.is_cpu and dense.is_pinned()):
        dense = dense.new_empty(dense.shape).copy_(dense)
    with sys.modules["torch"].cuda.device_of(dense):  # torch exports only from the current device
        return jax.dlpack.from_dlpack(dense.view(tensor.shape))


def require_cuda() -> None:
    try:
        jax.devices("gpu")
    except RuntimeError:
        extra = f"cuda{(sys.modules['torch'].version.cuda or '13').partition('.')[0]}"
        raise MissingExtra(
            "The tensors are on a GPU, but this JAX has none. Move them to the CPU, or install JAX's CUDA "
            f"build: {install_command(extra)}"
        ) from None


def keeps_float64() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def device_of(array: Array) -> None:
    """JAX places and shards its arrays itself."""


def is_own(value: object) -> bool:
    return isinstance(value, Array)


def is_trainable(array: Tree) -> bool:
    return False


def is_float(array: Tree) -> bool:
    return isinstance(array, Array | np.ndarray | np.generic) and jnp.issubdtype(array.dtype, jnp.floating)


def is_inexact(value: Tree) -> bool:
    """Whether it can have a gradient."""
    return isinstance(value, Array | np.ndarray | np.generic) and jnp.issubdtype(value.dtype, jnp.inexact)


def autocasts(array: Array) -> bool:
    return False


def cast(array: Array, dtype: DType) -> Array:
    return array.astype(dtype)


def widen(array: Array) -> Array:
    return array.astype(wide_dtype(array))


def wide_dtype(array: Array) -> DType:
    return jnp.promote_types(array.dtype, jnp.float32)


def copy(value: Tree) -> Tree:
    return value


reported = copy


def reported_root(squares: Array) -> Array:
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def as_index(array: Array, like: Array) -> Array:
    return array.astype(jnp.int32)


def numbers_if_known(array: Array) -> list[int] | None:
    return None if isinstance(array, jax.core.Tracer) else array.tolist()


def searchsorted(ends: Array, numbers: Array) -> Array:
    return jnp.searchsorted(ends, numbers, side="right")


def segment_sum(array: Array, owners: Array, size: int) -> Array:
    return jax.ops.segment_sum(array, owners, size, indices_are_sorted=True)


def word(value: int, like: Array) -> Array:
    return jnp.asarray(np.uint32(value))


def count(size: int, like: Array) -> Array:
    return jnp.arange(size, dtype=jnp.uint32)


def wrap(words: Array) -> Array:
    return words


def is_staging() -> bool:
    """Whether `jit` or `scan` is tracing. The arguments are no guide: they may all be closed over."""
    return isinstance(jnp.zeros(()), jax.core.Tracer)


def key_words(key: Key, like: Array) -> tuple[Tree, Tree]:
    if is_jax_key(key):
        high, low = jax.random.key_data(key)[-2:]
        return low, high
    if isinstance(key, Array):
        return key.astype(jnp.uint32), (key >> 31 >> 1).astype(jnp.uint32)
    is_generator = is_instance(key, "torch", "Generator")
    if (key is None or is_generator) and is_staging():
        raise ValueError(
            "key must be a JAX key or an int under jit or scan, where a fresh draw would be frozen into the "
            f"compiled function; got {key!r}. Pass a new key, or the step number, at each step."
        )
    if is_generator:
        key = sys.modules["torch"].randint(2**62, (), generator=key, device=key.device)
    return words_of(secrets.randbits(64) if key is None else int(key))


def from_host(draw: object, like: Array) -> None:
    """XLA fuses the draws into one kernel."""


def fresh_normal(like: Array) -> None:
    """JAX has no global generator."""


def fresh_uniform(size: int, like: Array) -> None:
    """JAX has no global generator."""


def lerp(start: Array, end: Array, weight: Array) -> Array:
    return weight * end + (1 - weight) * start


def sum_of_squares(rows: Array) -> Array:
    return (rows * rows).sum(tuple(range(1, rows.ndim)))


def std(array: Array) -> Array:
    return jnp.std(array, ddof=1)


def epsilon(array: Array) -> float:
    return float(jnp.finfo(array.dtype).eps)


def is_known_to_hold(flag: Array) -> bool:
    return not isinstance(flag, jax.core.Tracer) and bool(flag)


def anywhere(flags: Array) -> bool:
    return bool(flags.any())
