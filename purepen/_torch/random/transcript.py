"""What a pass takes from outside torch, to tell whether two passes drew the same."""

import itertools
from collections.abc import Sequence
from numbers import Number
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import HALF, Argument, Arguments, Keywords
from purepen._torch.compat import private, trees
from purepen._torch.compat.private import is_wrapped
from purepen._torch.random.generators import Generators, OwnGenerators

_CONSTANTS = (int, float, slice, np.ndarray, np.generic, Number)


class Transcript(OwnGenerators):
    """The ops of a pass, with their constants. The draws of a NumPy generator or of the clock show here."""

    def __init__(self, inputs: Sequence[Tensor], generators: Generators) -> None:
        super().__init__(generators)
        self._entries: list[object] = []
        self._read: list[tuple[int, object]] = []
        """The numbers that ops gave to Python, each with how many entries there were by then."""
        self._computed = WeakValueDictionary({id(tensor): tensor for tensor in inputs})
        self.saw_half = any(tensor.dtype in HALF for tensor in inputs)

    def __torch_function__(
        self, func: Function, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Argument:
        results = super().__torch_function__(func, types, args, kwargs)
        if func == private.reset_hooks:
            return results
        with private.function_modes_off():
            self._entries.append(func)
            self._entries += filter(self._is_from_outside, trees.leaves((args, kwargs) if kwargs else args))
            for leaf in trees.leaves(results):
                if isinstance(leaf, Tensor):
                    self.saw_half |= leaf.dtype in HALF
                    if not leaf.requires_grad:
                        self._computed[id(leaf)] = leaf
                elif isinstance(leaf, torch.Size) or self._is_from_outside(leaf):
                    self._read.append((len(self._entries), leaf))
        return results

    def matches(self, other: "Transcript") -> bool:
        return len(self._entries) == len(other._entries) and all(map(_equal, self._entries, other._entries))

    def parts_for_no_reason(self, other: "Transcript") -> bool:
        """Whether the two passes had read the same of their tensors when their Python first differed."""
        pairs = itertools.zip_longest(self._entries, other._entries)
        at, first = next((n, pair) for n, pair in enumerate(pairs) if not _equal(*pair))
        if all(isinstance(entry, Tensor) for entry in first):  # perhaps computed unseen, as by TorchScript
            return False
        ours, theirs = ([value for n, value in own._read if n <= at] for own in (self, other))
        return len(ours) == len(theirs) and all(map(_equal, ours, theirs))

    def _is_from_outside(self, value: object) -> bool:
        if not isinstance(value, Tensor):
            return isinstance(value, _CONSTANTS)
        if value.requires_grad or id(value) in self._computed:
            return False
        return value.is_cpu and value.layout is torch.strided and not is_wrapped(value)


def _equal(a: Argument, b: Argument) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | (a != a)).all())
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b or a != a)
