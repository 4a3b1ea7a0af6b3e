"""JAX's arrays as torch's tensors, and back."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from purepen._core.arrays import DType, Tree
from purepen._jax import arrays as xp

Value: TypeAlias = Any
"""A tensor, or what only JAX computes with: a key or unsigned words."""


@functools.cache
def torch_dtype(dtype: DType) -> torch.dtype | None:
    """The dtype in which torch computes what JAX would hold in `dtype`. Half precision becomes float32."""
    if jnp.issubdtype(dtype, jax.dtypes.extended) or dtype == jax.dtypes.float0:
        return None
    if dtype in (np.uint16, np.uint32):  # torch has few kernels for them
        return torch.int64
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return torch.float32 if is_narrow else getattr(torch, np.dtype(dtype).name, None)


@functools.cache
def stays_with_jax(dtype: DType) -> bool:
    return torch_dtype(dtype) is None or jnp.issubdtype(dtype, jnp.unsignedinteger)


def device_of(arrays: Sequence[Tree]) -> torch.device:
    return _for_torch([device for a in arrays if isinstance(a, jax.Array) for device in a.devices()])


def default_device() -> torch.device:
    """JAX's, on this thread."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return _for_torch([chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen))


def _for_torch(devices: Sequence[Tree]) -> torch.device:
    gpu = next((device for device in devices if device.platform == "gpu"), None)
    if gpu is None or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", gpu.local_hardware_id)


def held(value: Tree, like: Tree, device: torch.device) -> Value:
    """The value, in the framework that will most likely use it."""
    is_jax = stays_with_jax(getattr(like, "dtype", jax.dtypes.float0))
    return to_jax(value, like) if is_jax else to_torch(value, like, device)


def to_torch(array: Tree, like: Tree, device: torch.device) -> Value:
    """`like` is its variable's type. The tensor may share the array's memory, and is never written to."""
    if isinstance(array, Tensor) or (dtype := torch_dtype(like.dtype)) is None:
        return array
    if isinstance(array, jax.Array) and len(array.devices()) == 1 and device_of([array]).type == device.type:
        return torch.from_dlpack(array).to(device, dtype)
    return torch.tensor(np.asarray(array, str(dtype).removeprefix("torch.")), device=device)


def to_jax(value: Value, like: Tree) -> jax.Array:
    if not isinstance(value, Tensor):
        return value
    # In a callback JAX defaults to the host, and must stay there: its GPU is waiting for the callback.
    if value.is_cuda and default_device().type == "cuda":
        return xp.from_torch(value, copy=True).astype(like.dtype)
    return jax.device_put(np.array(value.numpy(force=True), like.dtype))
