"""Which torch calls may draw from the global generators. When in doubt, a call is taken to."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from purepen._torch import private, rng
from purepen._torch.features import find

Arguments = Sequence[Any]

# Functions in Python, which hide the ops that they call, and hooks, which run where nothing is watching.
_HIDDEN_DRAWS = re.compile(r"dropout|gumbel|fractional|lowrank|lobpcg|uniform_|register_hook")


def _given(args: Arguments, kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(name)


def _drops_out(args: Arguments, kwargs: dict[str, Any]) -> bool:
    return bool(kwargs["training"] and kwargs["p"])


def _drops_between_layers(args: Arguments, kwargs: dict[str, Any]) -> bool:
    """The dropout rate is a recurrent op's only float, and `train` follows it."""
    return bool(kwargs) or any(type(arg) is float and arg and args[at + 1] for at, arg in enumerate(args))


_ONLY_IF: dict[Any, Callable[[Arguments, dict[str, Any]], Any]] = {
    **dict.fromkeys((F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout), _drops_out),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _drops_between_layers),
    F.scaled_dot_product_attention: lambda args, kwargs: _given(args, kwargs, 4, "dropout_p"),
    F.multi_head_attention_forward: lambda args, kwargs: kwargs["training"] and args[10],
}


def may_draw(func: Any, args: Arguments, kwargs: dict[str, Any]) -> bool:
    if private.in_custom_function():  # where an extension's kernel may follow, unseen
        return True
    if func in _ONLY_IF:
        return bool(_ONLY_IF[func](args, kwargs))
    home = getattr(func, "__module__", None) or "torch"
    return _is_random(home, getattr(func, "__name__", ""))


@functools.cache
def _is_random(home: str, name: str) -> bool:
    is_foreign = home.partition(".")[0] != "torch" or (home.startswith("torch._ops") and "aten" not in home)
    if is_foreign or _HIDDEN_DRAWS.search(name):
        return True
    packet = None if name.startswith("__") else find(f"ops.aten.{name.partition('.')[0]}")
    overloads = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


class DrawWatch(TorchFunctionMode):
    """Tells `rng` of the draws in code that runs outside the sandbox."""

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Arguments = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if rng.is_waiting() and may_draw(func, args, kwargs or {}):
            rng.before_draw()
        return func(*args, **(kwargs or {}))
