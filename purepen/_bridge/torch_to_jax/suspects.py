"""Find the custom autograd Functions whose backward is not the derivative of their forward."""

import inspect
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from purepen._core.report import TOLERANCE
from purepen._torch.arrays import Argument, Context
from purepen._torch.compat import private


def notes(calls: Mapping[type[Function], Sequence[Argument]]) -> tuple[str, ...]:
    """`calls` holds the arguments of each Function's last call."""
    return tuple(
        f"Suspect {function.__name__} ({_place(function)}): its backward is not the derivative of its "
        "forward, to second order. For a straight-through estimator or a gradient reversal that is by "
        "design, since JAX sees only the forward; otherwise the backward is wrong."
        for function, args in calls.items()
        if not _is_consistent(function, args)
    ) or (
        "No custom autograd.Function explains this. Suspect a hook that changes gradients, randomness from "
        "outside torch, or an input that lies exactly on a kink.",
    )


def _is_consistent(function: type[Function], args: Sequence[Argument]) -> bool:
    def forward(*args: Argument) -> Argument:
        if not _takes_ctx(function):
            return function.forward(*args)
        ctx: Context = FunctionCtx()
        ctx.needs_input_grad = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        return function.forward(ctx, *args)

    try:
        claimed, true = (_two_derivatives(fn, args) for fn in (function.apply, forward))
    except RuntimeError:
        return False
    return all((a - b).norm() <= TOLERANCE * b.norm() for a, b in zip(claimed, true, strict=True))


def _two_derivatives(fn: Callable[..., Argument], args: Sequence[Argument]) -> list[Tensor]:
    """Of a fixed function of `fn`'s outputs that is curved, so that every term takes part."""
    args = tuple(map(_fresh, args))
    inputs = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
    if not inputs:
        return []
    with torch.random.fork_rng([]):
        outputs = fn(*(arg.clone() if isinstance(arg, Tensor) else arg for arg in args))
    found: list[Tensor] = []
    for _ in range(2):
        tensors = [
            item
            for item in (outputs if isinstance(outputs, tuple) else (outputs,))
            if isinstance(item, Tensor)
        ]
        total: Argument = sum(
            (tensor + 1).sin().sum() for tensor in (*tensors, *inputs) if tensor.requires_grad
        )
        # Unlike `autograd.grad`, this keeps the function modes on while a custom backward runs.
        outputs = tuple(private.gradients([total], inputs, [torch.ones_like(total)], keep=True, record=True))
        found += outputs
    return found


def _fresh(arg: Argument) -> Argument:
    return arg.detach().clone().requires_grad_(arg.requires_grad) if isinstance(arg, Tensor) else arg


def _takes_ctx(function: type[Function]) -> bool:
    return function.setup_context is Function.setup_context


def _place(function: type[Function]) -> str:
    code = inspect.unwrap(function.backward).__code__
    return f"{code.co_filename}:{code.co_firstlineno}"
