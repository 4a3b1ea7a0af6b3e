"""Which torch calls may draw from a generator."""

import functools
import re
from collections.abc import Callable

import torch
from torch.nn import functional as F

from purepen._core.options import Function
from purepen._torch.arrays import Arguments, Keywords, given

Condition = Callable[[Arguments, Keywords], object]

# Functions in Python, which hide the ops that they call.
_HIDDEN_DRAWS = re.compile(r"dropout|gumbel|fractional|lowrank|lobpcg|uniform_")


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


def may_draw(func: Function, args: Arguments, kwargs: Keywords) -> bool:
    return bool(_ONLY_IF[func](args, kwargs)) if func in _ONLY_IF else may_ever_draw(func)


@functools.lru_cache(1024)
def may_ever_draw(func: Function) -> bool:
    return func in _ONLY_IF or is_foreign(func) or _is_random(getattr(func, "__name__", ""))


def is_foreign(func: Function) -> bool:
    """Whether it is a custom op, or a custom Function under `torch.func`, which may do anything."""
    home = getattr(func, "__module__", None) or "torch"
    is_custom_op = home.startswith(("torch._ops", "torch.ops")) and not home.endswith((".aten", ".prim"))
    return (
        home.partition(".")[0] != "torch"
        or is_custom_op
        or "custom_function" in getattr(func, "__name__", "")
    )


@functools.cache
def _is_random(name: str) -> bool:
    if _HIDDEN_DRAWS.search(name):
        return True
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name.partition(".")[0], None)
    overloads = [getattr(packet, overload) for overload in getattr(packet, "overloads", list)()]
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)
