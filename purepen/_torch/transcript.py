"""What a pass takes from outside torch, to tell whether two passes drew the same."""

from collections.abc import Sequence
from numbers import Number

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purepen._core.options import Function
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.compat import private
from purepen._torch.compat.private import is_wrapped, pytree


class Transcript(TorchFunctionMode):
    """The ops of a pass, with their constants. The draws of a NumPy generator or of the clock show here."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._entries: list[object] = []
        self._computed = {id(tensor): tensor for tensor in inputs}

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Arguments = (), kwargs: Keywords | None = None
    ) -> Argument:
        results = func(*args, **(kwargs or {}))
        if func != private.reset_hooks:
            with private.function_modes_off():
                self._entries += [func, *filter(self._is_from_outside, pytree.tree_leaves((args, kwargs)))]
                constants = filter(self._is_from_outside, pytree.tree_leaves(results))
                self._computed.update((id(leaf), leaf) for leaf in constants if isinstance(leaf, Tensor))
        return results

    def matches(self, other: "Transcript") -> bool:
        return len(self._entries) == len(other._entries) and all(map(_equal, self._entries, other._entries))

    def _is_from_outside(self, value: object) -> bool:
        if not isinstance(value, Tensor):
            return isinstance(value, Number | np.ndarray | np.generic | slice)
        plain = value.is_cpu and value.layout is torch.strided and not is_wrapped(value)
        return plain and not value.requires_grad and id(value) not in self._computed


def _equal(a: Argument, b: Argument) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | (a != a)).all())
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b or a != a)
