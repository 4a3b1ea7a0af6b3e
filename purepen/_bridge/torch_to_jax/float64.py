"""Run a critic in float64 whatever precision it asks for."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from purepen._core.options import Function
from purepen._torch.arrays import Argument, given
from purepen._torch.compat import private
from purepen._torch.rules.rewrites.norms import weight_norm
from purepen._torch.settings import autocast_off

_NARROW = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}
CASTS: dict[Function, torch.dtype] = {
    Tensor.half: torch.float16,
    Tensor.bfloat16: torch.bfloat16,
    Tensor.float: torch.float32,
    Tensor.double: torch.float64,
}
_TYPE_NAMES = {
    "HalfTensor": torch.float16,
    "BFloat16Tensor": torch.bfloat16,
    "FloatTensor": torch.float32,
    "DoubleTensor": torch.float64,
}


def _hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    x = input.clone() if inplace else input
    result = x * F.hardtanh(x + 3, 0.0, 6.0) / 6
    return input.copy_(result) if inplace else result


SPELLED_OUT: dict[Function, Function] = {F.hardswish: _hardswish, private.weight_norm: weight_norm}
"""The ops whose CUDA kernels have a float32 constant or root in them, even for float64."""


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
        if func in CASTS:
            func = Tensor.double
        elif func is Tensor.type and (name := _type_name(args, kwargs)):
            args, kwargs = (args[0], f"{name.rpartition('.')[0]}.DoubleTensor"), {}
        if getattr(func, "__name__", "") in ("__get__", "__set__", "untyped_storage", "grad"):
            return func(*args, **kwargs)
        args, kwargs = _widened(tuple(args)), {name: _widened(value) for name, value in kwargs.items()}
        result = SPELLED_OUT[func](*args, **kwargs) if func in SPELLED_OUT else NotImplemented
        if result is NotImplemented:
            result = func(*args, **kwargs)
        return _widened(result) if isinstance(result, Tensor) else result


def dtype_asked_by(
    func: Function, args: Sequence[Argument], kwargs: dict[str, Argument]
) -> torch.dtype | None:
    if func is Tensor.type and (name := _type_name(args, kwargs)):
        return _TYPE_NAMES[name.rpartition(".")[2]]
    values = (torch.float64 if value is float else value for value in (*args, *kwargs.values()))
    return next((value for value in values if isinstance(value, torch.dtype)), CASTS.get(func))


def _type_name(args: Sequence[Argument], kwargs: dict[str, Argument]) -> str | None:
    """The floating-point type that `Tensor.type` is given as a class or a string: `torch.FloatTensor`."""
    kind = given(args, kwargs, 1, "dtype")
    name = f"{kind.__module__}.{kind.__name__}" if isinstance(kind, type) else kind
    return name if isinstance(name, str) and name.rpartition(".")[2] in _TYPE_NAMES else None


def _widened(value: Argument) -> Argument:
    if isinstance(value, Tensor):
        return value.to(_NARROW[value.dtype]) if value.dtype in _NARROW else value
    if type(value) in (tuple, list):
        return type(value)(map(_widened, value))
    return _NARROW.get(value, value) if isinstance(value, torch.dtype) else value
