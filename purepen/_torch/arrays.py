"""`purepen._core.arrays.Arrays`, in torch."""

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from purepen._core.arrays import Array, Structure, Tree
from purepen._core.frameworks import is_jax_key
from purepen._core.options import Key
from purepen._core.random import WORD, masked, words_of
from purepen._core.trees import Skeleton
from purepen._torch.compat import private
from purepen._torch.compat.private import pytree

Argument: TypeAlias = Any
"""Whatever a torch op takes or gives."""
Arguments: TypeAlias = Sequence[Argument]
Keywords: TypeAlias = dict[str, Argument]
Context: TypeAlias = Any
"""An `autograd.Function`'s `ctx`, which takes any attribute."""

HALF = (torch.float16, torch.bfloat16)
SMALL = 2**15
"""Below this many elements, time goes on the number of ops and not on their size."""

amax = torch.amax
broadcast_to = torch.broadcast_to
concatenate = torch.cat
constant = reported = operator.methodcaller("detach")
cos = torch.cos
device_of = operator.attrgetter("device")
lerp = torch.lerp
log = torch.log
relu = torch.relu
sqrt = torch.sqrt
std = torch.std
where = torch.where
wrap = masked
zeros_like = torch.zeros_like

private.register_static(Skeleton)


def given(args: Arguments, kwargs: Keywords, position: int, name: str) -> Argument:
    return args[position] if len(args) > position else kwargs.get(name)


def flatten(tree: Tree) -> tuple[list[Tree], Structure]:
    return ([tree], None) if isinstance(tree, Tensor) else pytree.tree_flatten(tree)


def unflatten(structure: Structure, leaves: Sequence[object]) -> Tree:
    return leaves[0] if structure is None else pytree.tree_unflatten(leaves, structure)


def tree_map(fn: Callable[..., object], first: Tree, *others: Tree) -> Tree:
    """Map over the library's own trees: lists and tuples, named or not. `pytree` is ten times slower."""
    if not isinstance(first, list | tuple):
        return first if first is None or type(first) is Skeleton else fn(first, *others)
    children = list(map(tree_map, itertools.repeat(fn), first, *others))
    return type(first)(*children) if hasattr(first, "_fields") else type(first)(children)


def convert(argument: str, array: Array, device: torch.device | None) -> Tensor:
    if isinstance(array, Tensor):
        return array.clone() if array.is_inference() else array
    if isinstance(array, np.ndarray | np.generic):
        if array.dtype.kind not in "biufc":
            raise TypeError(f"{argument} must hold numbers; got dtype {array.dtype}. Encode it first.")
        usable = array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
        return torch.as_tensor(
            array if usable else np.array(array, array.dtype.newbyteorder("=")), device=device
        )
    if isinstance(array, sys.modules["jax"].core.Tracer):
        raise TypeError(
            f"{argument} must be concrete for a torch critic; got a JAX tracer. Call purepen outside jit."
        )
    return torch.from_dlpack(array).to(device)


def as_tensor(value: Tensor | float, device: torch.device, dtype: torch.dtype = torch.float64) -> Tensor:
    """A Python number as a tensor, so that a new value is a new input to compiled code, not new code."""
    if isinstance(value, Tensor):
        return value
    return torch.full((), value, dtype=torch.int64 if isinstance(value, int) else dtype, device=device)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, so that the host can neither send nor read numbers."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def from_host(draw: Callable[[], np.ndarray], like: Tensor) -> Tensor | None:
    if not (like.is_cpu or like.is_cuda) or is_capturing(like.device):
        return None
    return torch.from_numpy(draw()).to(like.device, wide_dtype(like), non_blocking=True)


def address(tensor: Tensor) -> int:
    """A number that is the same for the tensors which share one storage."""
    tensor = private.plain(tensor)
    try:
        return private.storage_id(tensor.untyped_storage())
    except (RuntimeError, NotImplementedError, ValueError):
        return -id(tensor)


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    """`address` of each, in a quarter of the time."""
    try:
        return list(map(private.storage_id, map(Tensor.untyped_storage, tensors)))
    except (RuntimeError, NotImplementedError, ValueError):
        return list(map(address, tensors))


def view_of_memory(tensor: Tensor) -> str:
    """The same for two tensors of the very same elements. It is text, since symbolic sizes have no hash."""
    place = (tensor.storage_offset(), tensor.stride()) if tensor.layout is torch.strided else ()
    return repr((address(tensor), tensor.shape, tensor.dtype, place))


def is_small(tensor: Tensor, bound: int | None = None) -> bool:
    """A size that is symbolic counts as large. Asking would tie the compiled code to the answer."""
    size = tensor.numel()
    return type(size) is int and size < (bound or SMALL)


def is_own(value: object) -> bool:
    return isinstance(value, Tensor)


def is_trainable(array: Array) -> bool:
    return isinstance(array, Tensor) and array.requires_grad


def is_float(array: Tensor) -> bool:
    return isinstance(array, Tensor) and array.is_floating_point()


def is_inexact(value: object) -> bool:
    """Whether it can have a gradient."""
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def autocasts(array: Tensor) -> bool:
    return autocast_dtype(array.device.type) is not None


def autocast_dtype(kind: str) -> torch.dtype | None:
    """What autocast casts to on this kind of device, if it is on."""
    is_on = _has_autocast(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


_has_autocast = functools.cache(torch.amp.is_autocast_available)


def cast(array: Tensor, dtype: torch.dtype) -> Tensor:
    return array if array.dtype == dtype else array.to(dtype)


def widen(array: Tensor) -> Tensor:
    return array.float() if array.dtype in HALF else array


def wide_dtype(array: Tensor) -> torch.dtype:
    return torch.float32 if array.dtype in HALF else array.dtype


def copy(value: Tree) -> Tree:
    return value.clone() if isinstance(value, Tensor) else value


def reported_root(squares: Tensor) -> Tensor:
    return squares.detach().sqrt()


def as_index(array: Tensor, like: Tensor) -> Tensor:
    return array.to(like.device, torch.int64)


def numbers_if_known(array: Array) -> list[int] | None:
    if isinstance(array, Tensor) and (
        array.is_meta or private.is_wrapped(array) or is_capturing(array.device)
    ):
        return None
    with private.unobserved() if private.in_transform() else contextlib.nullcontext():
        return array.tolist()


def searchsorted(ends: Tensor, numbers: Tensor) -> Tensor:
    return torch.searchsorted(ends, numbers, right=True)


def segment_sum(array: Tensor, owners: Tensor, size: int) -> Tensor:
    return array.new_zeros((size, *array.shape[1:])).index_add(0, owners, array)


def word(value: int, like: Tensor) -> int:
    """A word stays a Python int, on which arithmetic launches no kernel."""
    return value


def count(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def key_words(key: Key, like: Tensor) -> tuple[Array, Array]:
    if key is None:
        return torch.randint(WORD + 1, (), device=like.device), 0
    if isinstance(key, torch.Generator) and key.device.type == "cpu" and is_capturing(like.device):
        raise ValueError(
            "key must be an int or a tensor on the device while a CUDA graph is being captured; got a CPU "
            "generator, whose one draw every replay would repeat. Use a tensor, and change it in place."
        )
    key = drawn_key(key)
    if isinstance(key, Tensor) and (not key.is_cpu or private.is_wrapped(key)):
        key = key.to(like.device, torch.int64)
        return key & WORD, (key >> 32) & WORD
    return words_of(key_as_int(key))


def drawn_key(key: Key) -> Key:
    """A generator's next draw, on its own device. Any other key is itself."""
    if not isinstance(key, torch.Generator):
        return key
    return torch.randint(2**62, (), generator=key, device=key.device)


def key_as_int(key: Key) -> int:
    """A generator advances. Of the keys that `vmap` maps over, the first stands for all."""
    key = drawn_key(key)
    if isinstance(key, Tensor):
        return int(torch.func.debug_unwrap(key).flatten()[0])
    if is_jax_key(key):
        high, low = np.asarray(sys.modules["jax"].random.key_data(key))[-2:].tolist()
        return high << 32 | low
    return int(key)


def fresh_uniform(size: int, like: Tensor) -> Tensor:
    return torch.rand(size, dtype=wide_dtype(like), device=like.device)


def fresh_normal(like: Tensor) -> Tensor:
    return torch.randn_like(like, dtype=wide_dtype(like))


def sum_of_squares(rows: Tensor) -> Tensor:
    if is_small(rows) or private.in_transform():
        return (rows * rows).sum(tuple(range(1, rows.ndim)))
    return PurepenSumOfSquares.apply(rows)


class PurepenSumOfSquares(torch.autograd.Function):
    """A sum of squares whose backward makes one tensor the size of the data, where torch's makes three."""

    @staticmethod
    def forward(ctx: Context, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return rows.square().sum(tuple(range(1, rows.ndim)))

    @staticmethod
    def backward(ctx: Context, g: Tensor) -> Tensor:
        (rows,) = ctx.saved_tensors
        return rows * (2 * g).view(-1, *[1] * (rows.ndim - 1))


def softplus(array: Tensor) -> Tensor:
    """Exact in float64, where the default cut-off at 20 is not."""
    return torch.nn.functional.softplus(array, threshold=40)


def epsilon(array: Tensor) -> float:
    return torch.finfo(autocast_dtype(array.device.type) or array.dtype).eps


def is_known_to_hold(flag: Tensor) -> bool:
    plain = torch.func.debug_unwrap(flag)
    return not (plain.ndim or flag.is_meta or private.is_tracing() or is_capturing(flag.device)) and bool(
        plain
    )


def anywhere(flags: Tensor) -> bool:
    return bool(torch.func.debug_unwrap(flags).any())
