"""Which torch calls may draw from a generator, and what a pass draws from elsewhere."""

import re
from collections.abc import Callable, Sequence
from numbers import Number

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._core.arrays import Tree
from purepen._core.options import Function
from purepen._torch.arrays import Argument
from purepen._torch.compat.features import find
from purepen._torch.compat.private import is_wrapped, pytree

Arguments = Sequence[Argument]
Keywords = dict[str, Argument]
Condition = Callable[[Arguments, Keywords], object]

# Functions in Python, which hide the ops that they call, and hooks, which run where nothing is watching.
_HIDDEN_DRAWS = re.compile(r"dropout|gumbel|fractional|lowrank|lobpcg|uniform_|register_hook")


def given(args: Arguments, kwargs: Keywords, position: int, name: str) -> Argument:
    return args[position] if len(args) > position else kwargs.get(name)


def _drops_out(args: Arguments, kwargs: Keywords) -> bool:
    return bool(kwargs["training"] and kwargs["p"])


def _drops_between_layers(args: Arguments, kwargs: Keywords) -> bool:
    """The dropout rate is a recurrent op's only float, and `train` follows it."""
    return bool(kwargs) or any(type(arg) is float and arg and args[at + 1] for at, arg in enumerate(args))


_ONLY_IF: dict[Function, Condition] = {
    **dict.fromkeys((F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout), _drops_out),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _drops_between_layers),
    F.scaled_dot_product_attention: lambda args, kwargs: given(args, kwargs, 4, "dropout_p"),
    F.multi_head_attention_forward: lambda args, kwargs: kwargs["training"] and args[10],
}


def draws_if(func: Function) -> Condition | None:
    """From the arguments of a call of `func`, whether it may draw. None if it never does."""
    if func in _ONLY_IF:
        return _ONLY_IF[func]
    return (
        (lambda args, kwargs: True) if is_foreign(func) or _is_random(getattr(func, "__name__", "")) else None
    )


def is_foreign(func: Function) -> bool:
    """Whether it is a custom op, or a custom Function under `torch.func`, which may do anything."""
    home = getattr(func, "__module__", None) or "torch"
    is_custom_op = home.startswith(("torch._ops", "torch.ops")) and "aten" not in home
    return (
        home.partition(".")[0] != "torch"
        or is_custom_op
        or "custom_function" in getattr(func, "__name__", "")
    )


def _is_random(name: str) -> bool:
    if _HIDDEN_DRAWS.search(name):
        return True
    packet = None if name.startswith("__") else find(f"ops.aten.{name.partition('.')[0]}")
    overloads = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


class Transcript:
    """The ops of a pass, with all that they took from outside torch. NumPy's and Python's draws show here."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self._entries: list[object] = []
        self._computed = {id(tensor): tensor for tensor in inputs}

    def note(self, func: Function, operands: Tree, results: Tree) -> None:
        self._entries.append(func)
        self._entries += [leaf for leaf in pytree.tree_leaves(operands) if self._is_from_outside(leaf)]
        constants = [leaf for leaf in pytree.tree_leaves(results) if self._is_from_outside(leaf)]
        self._computed.update((id(leaf), leaf) for leaf in constants if isinstance(leaf, Tensor))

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
