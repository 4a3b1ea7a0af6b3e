"""Run a critic in float64 whatever precision it asks for."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purepen._core.options import Function
from purepen._torch.arrays import Argument
from purepen._torch.settings import autocast_off

_NARROW = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}


@contextlib.contextmanager
def everything_float64(device: torch.device) -> Iterator[None]:
    with autocast_off(device), _Float64():
        yield


class _Float64(TorchFunctionMode):
    """Widens the tensors that a critic closes over, and overrules its casts."""

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Argument] = (),
        kwargs: dict[str, Argument] | None = None,
    ) -> Argument:
        kwargs = kwargs or {}
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        if getattr(func, "__name__", "") in ("__get__", "__set__", "untyped_storage", "grad"):
            return func(*args, **kwargs)
        result = func(*_widened(tuple(args)), **{name: _widened(value) for name, value in kwargs.items()})
        return _widened(result) if isinstance(result, Tensor) else result


def _widened(value: Argument) -> Argument:
    if isinstance(value, Tensor):
        return value.to(_NARROW[value.dtype]) if value.dtype in _NARROW else value
    if type(value) in (tuple, list):
        return type(value)(map(_widened, value))
    return _NARROW.get(value, value) if isinstance(value, torch.dtype) else value
