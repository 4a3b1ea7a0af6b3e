"""Keep a long attention's results beside its block's input, so that the block's replays skip its kernel.

A block is replayed three times for two derivatives. As under torch's selective checkpoint, autograd still
makes the kernel's own node at each replay.
"""

from collections.abc import Sequence

from torch import Tensor

from purepen._core.attention import is_long
from purepen._core.options import Function
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.compat import private
from purepen._torch.compat.kernels import KernelMode


def is_worth_keeping(query: Tensor, key: Tensor) -> bool:
    """Whether attention is long, and a seventh of its block's products: as many keys as channels."""
    if query.is_nested or query.ndim != 4:
        return False
    return is_long(query.shape[2], key.shape[-2]) and key.shape[-2] >= query.shape[1] * query.shape[3]


class KeptAttention(KernelMode):
    """`scaled_dot_product_attention` for one step of a tape, whose operands are the same at every call."""

    def __init__(self, attention: Function) -> None:
        self._attention = attention
        self._results: dict[Function, Sequence[Argument]] = {}
        self._first: tuple[Tensor, int] | None = None

    def __call__(self, *args: Argument, **kwargs: Argument) -> Tensor:
        if self._first and private.version(self._first[0]) != self._first[1]:  # the block overwrites it
            return self._attention(*args, **kwargs)
        with self:
            output = self._attention(*args, **kwargs)
        self._first = self._first or (output.detach(), private.version(output))
        return output

    def __torch_dispatch__(
        self, func: Function, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Argument:
        if not func.__name__.startswith(private.FUSED_ATTENTION):
            return func(*args, **kwargs or {})
        if func not in self._results:
            self._results[func] = func(*args, **kwargs or {})
        return tuple(t.detach() if isinstance(t, Tensor) else t for t in self._results[func])
