"""Keep a caller's `torch.compile` out of our code: what it makes has no second derivative."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, applied only once Dynamo is loaded, so that nothing is imported for it."""
    hidden: list[Callable[P, R]] = []

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not hidden and "torch._dynamo" in sys.modules:
            hidden.append(sys.modules["torch"].compiler.disable(function))
        return (hidden[0] if hidden else function)(*args, **kwargs)

    return call
