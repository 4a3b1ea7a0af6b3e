"""What the recorder needs to know about an ATen op, worked out once from its schema."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from purepen._bridge.torch_to_jax import private
from purepen._bridge.torch_to_jax.private import OpOverload
from purepen._bridge.torch_to_jax.translations import TABLE, Translation

_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}

# Their results do not vary with their tensor arguments' values, or are draws with no derivative.
_CONSTANT = _UNINITIALISED | {
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero", "fill.Scalar"),
    *("rand_like", "randn_like", "randint_like", "bernoulli", "poisson", "normal", "uniform", "random"),
    *("exponential", "cauchy", "log_normal", "geometric"),
}

_NOTED = {"clone", "_local_scalar_dense", "unsafe_split", "unsafe_split_with_sizes"}

# In training mode these update their running statistics, and their schemas do not say so.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    """The op's name, without namespace, overload or the underscore of an in-place op."""
    functional: OpOverload
    """The same op without its side effect, where torch has one."""
    key: str
    translation: Translation | None
    decomposition: Callable[..., Any] | None
    defaults: tuple[tuple[str, Any], ...]
    """The name and default of each argument of `functional`."""
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument whose elements the op changes."""
    reshapes_in_place: bool
    is_view: bool
    constant: bool
    uninitialised: bool
    special: bool
    """Whether the recorder has anything to note about its results."""


@cache
def describe(op: OpOverload) -> Op:
    schema = private.schema(op)
    functional = _functional(op)
    name = functional.overloadpacket.__name__.removesuffix("_")
    names = [functional.__name__, name] if op.namespace == "aten" else []
    key = next((candidate for candidate in names if candidate in TABLE), "")
    reshapes_in_place = torch.Tag.inplace_view in op.tags
    written = tuple(
        (position, argument.name)
        for position, argument in enumerate(schema.arguments)
        if (_is_written(argument) and not reshapes_in_place)
        or (name in _BATCH_NORMS and argument.name.startswith("running_"))
    )
    return Op(
        name=name,
        functional=functional,
        key=key,
        translation=TABLE.get(key),
        decomposition=None if key else _decomposition(functional),
        defaults=tuple((arg.name, arg.default_value) for arg in _arguments(functional)),
        written=written,
        reshapes_in_place=reshapes_in_place,
        is_view=op.is_view,
        constant=not _CONSTANT.isdisjoint(names),
        uninitialised=not _UNINITIALISED.isdisjoint(names),
        special=name in _NOTED or not _CONSTANT.isdisjoint(names),
    )


def _is_written(argument: torch.Argument) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def _arguments(op: OpOverload) -> list[torch.Argument]:
    return [argument for argument in private.schema(op).arguments if not argument.is_out]


def _signature(op: OpOverload) -> list[str]:
    return [str(argument.type) for argument in _arguments(op)]


def _functional(op: OpOverload) -> OpOverload:
    if not private.schema(op).is_mutable:
        return op
    name = op.overloadpacket.__name__.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    for candidate in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        if not private.schema(candidate).is_mutable and _signature(candidate) == _signature(op):
            return candidate
    return op


def _decomposition(op: OpOverload) -> Callable[..., Any] | None:
    # A decomposition runs beside the real op, so it must not draw or write a second time.
    if torch.Tag.nondeterministic_seeded in op.tags or private.schema(op).is_mutable:
        return None
    return private.decompositions().get(op) or (op.decompose if private.is_composite(op) else None)
