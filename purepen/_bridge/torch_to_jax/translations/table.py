"""The table from ATen ops to JAX functions, and how to add to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

Array = jax.Array
Ints = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])


class Out(NamedTuple):
    """What torch returned from the op: its first floating-point result, and where it ran."""

    shape: Ints
    dtype: Any
    torch_dtype: Any
    device: str
    recorded: Any
    """The result named by `recorded=`, as torch computed it."""

    def cast(self, value: Any) -> Array:
        """Promotes as torch did, which JAX's own rules would not."""
        return jnp.asarray(value).astype(self.dtype)


@dataclass(frozen=True, slots=True)
class Translation:
    function: Callable[..., Any]
    lifts_scalars: bool
    recorded: int | None
    prepare: Callable[..., list[Any] | None] | None


TABLE: dict[str, Translation] = {}


def translates(
    *ops: str,
    lifts_scalars: bool = False,
    recorded: int | None = None,
    prepare: Callable[..., list[Any] | None] | None = None,
) -> Callable[[Function], Function]:
    """Registers `function(out, *args)`, which gets every argument of the op's schema, by position.

    It returns the op's result, or a sequence of its leading results. In-place and `out=` variants
    need no entry.

    Args:
        ops: `"name.overload"`, or `"name"` for the overloads that have no entry of their own.
        lifts_scalars: Python floats arrive as 0-d arrays, so a new value is not a new program.
        recorded: the position of a result to take from torch (indices, a random mask) as `out.recorded`.
        prepare: rewrites the list of torch arguments while recording, after the op has run, or
            returns None for arguments that the translation does not cover.
    """

    def register(function: Function) -> Function:
        for op in ops:
            assert op not in TABLE, f"{op} is translated twice"
            TABLE[op] = Translation(function, lifts_scalars, recorded, prepare)
        return function

    return register


def per_axis(values: Ints | int, rank: int) -> Ints:
    """ATen lets one number stand for every spatial axis."""
    values = (values,) if isinstance(values, int) else values
    return values * rank if len(values) == 1 else values


def along(vector: Any, axis: int, rank: int) -> Any:
    """Shapes a vector to broadcast along one axis."""
    return vector.reshape([-1 if a == axis % rank else 1 for a in range(rank)])
