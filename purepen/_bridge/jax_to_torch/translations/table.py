"""The table from JAX's primitives to torch functions, and how to add to it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from purepen._core.arrays import DType
from purepen._core.options import Function
from purepen._jax.jaxprs import Equation

F = TypeVar("F", bound=Function)
Ints = Sequence[int]


class Out(NamedTuple):
    """What the primitive's first result must be."""

    shape: tuple[int, ...]
    dtype: DType
    device: torch.device


class Translation(NamedTuple):
    function: Function
    takes_integers: bool
    covers: Callable[[Equation], bool]


TABLE: dict[str, Translation] = {}


def translates(
    *names: str, takes_integers: bool = False, covers: Callable[[Equation], bool] = lambda equation: True
) -> Callable[[F], F]:
    """Registers `function(out, *operands, **parameters)`. It must not write to an operand.

    Args:
        takes_integers: It is right for integers and booleans too. Otherwise JAX computes those, and has to
            compile for each new shape.
        covers: Whether the translation holds for an equation's parameters.
    """

    def register(function: F) -> F:
        for name in names:
            assert name not in TABLE, f"{name} is translated twice"
            TABLE[name] = Translation(function, takes_integers, covers)
        return function

    return register


def translation_of(equation: Equation) -> Translation | None:
    found = TABLE.get(equation.primitive.name)
    return found if found and found.covers(equation) else None


def along(out: Out, axis: int) -> torch.Tensor:
    """Each position's index on one axis of the result, shaped to broadcast."""
    shape = [size if other == axis else 1 for other, size in enumerate(out.shape)]
    return torch.arange(out.shape[axis], device=out.device).view(shape)
