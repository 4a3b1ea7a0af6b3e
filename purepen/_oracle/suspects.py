"""Find the custom autograd Functions whose backward is not the derivative of their forward."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from purepen._torch.graph import OURS
from purepen._torch.private import FunctionBase

T = TypeVar("T")


def notes(compute: Callable[[], T], agree: Callable[[T, T], bool]) -> tuple[str, ...]:
    """A Function is a suspect if letting autograd differentiate its forward changes `compute()`."""
    used: dict[type[Function], None] = {}
    with _applying(lambda function: used.setdefault(function) is not None):
        baseline = compute()
    found = []
    for suspect in used:
        try:
            with _applying(lambda function, suspect=suspect: function is suspect):  # type: ignore[misc]
                cleared = agree(baseline, compute())
        except (RuntimeError, ValueError):
            cleared = False
        if not cleared:
            found.append(
                f"Suspect {suspect.__name__} ({_place(suspect)}): its backward is not the derivative of its "
                "forward, to second order. For a straight-through estimator or a gradient reversal that "
                "is by design, since JAX sees only the forward; otherwise the backward is wrong."
            )
    return tuple(found) or (
        "No custom autograd.Function explains this. Suspect a hook that changes gradients, "
        "randomness from outside torch, or an input that lies exactly on a kink.",
    )


@contextlib.contextmanager
def _applying(inlines: Callable[[type[Function]], bool]) -> Iterator[None]:
    def apply(function: type[Function], *args: Any, **kwargs: Any) -> Any:
        if function.__name__.startswith(OURS) or not inlines(function):
            return super(FunctionBase, function).apply(*args, **kwargs)
        if function.setup_context is not Function.setup_context:
            return function.forward(*args, **kwargs)
        ctx: Any = FunctionCtx()
        ctx.needs_input_grad = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        return function.forward(ctx, *args, **kwargs)

    FunctionBase.apply = classmethod(apply)
    try:
        yield
    finally:
        del FunctionBase.apply


def _place(function: type[Function]) -> str:
    code = inspect.unwrap(function.backward).__code__
    return f"{code.co_filename}:{code.co_firstlineno}"
