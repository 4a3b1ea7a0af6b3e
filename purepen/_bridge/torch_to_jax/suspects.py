"""Find the custom autograd Functions whose backward is not the derivative of their forward."""

import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.function import Function

from purepen._core.errors import UnsupportedCritic
from purepen._core.report import TOLERANCE
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.arrays import Argument
from purepen._torch.compat import private
from purepen._torch.functions.checks import NoAccumulation
from purepen._torch.functions.intermediates import forward_of, spare_context
from purepen._torch.random.generators import rewound

Calls = Sequence[tuple[type[Function], Sequence[Argument]]]


def notes(calls: Calls) -> tuple[str, ...]:
    return tuple(
        f"Suspect {function.__name__} ({_place(function)}): its backward is not the derivative of its "
        "forward, to second order. For a straight-through estimator or a gradient reversal that is by "
        "design, since JAX sees only the forward; otherwise the backward is wrong."
        for function, args in dict(calls).items()
        if not _is_consistent(function, args, 2, TOLERANCE)
    ) or (
        "No custom autograd.Function explains this. Suspect a hook that changes gradients, randomness from "
        "outside torch, or an input that lies exactly on a kink.",
    )


def refuse_other_gradients(calls: Calls, hooks: Sequence[tuple[Callable[..., Argument], Tensor]]) -> None:
    """Raise if a Function or a hook gives another first derivative than the forward pass has."""
    culprits = [
        f"the backward of {function.__name__} ({_place(function)})"
        for function, args in calls
        if _is_consistent(function, args, 1, _tolerance(args)) is False
    ]
    for hook, tensor in hooks:
        gradient = torch.linspace(-1e3, 1e3, tensor.numel() + 1)[1:].to(tensor).view(tensor.shape)
        if (found := hook(gradient.clone())) is not None and not torch.equal(found, gradient):
            culprits.append(f"the gradient hook {getattr(hook, '__name__', hook)}")
    if culprits:
        raise UnsupportedCritic(
            f'backend="jax" differentiates the forward pass, but {culprits[0]} gives another gradient, as a '
            'gradient reversal or a straight-through estimator does. Use backend="torch".'
        )


def _tolerance(args: Sequence[Argument]) -> float:
    """Wide enough for rounding, and for the odd input that lies on a kink."""
    return max([1e-3, *(torch.finfo(arg.dtype).eps ** 0.5 for arg in args if xp.is_float(arg))])


def _is_consistent(
    function: type[Function], args: Sequence[Argument], orders: int, tolerance: float
) -> bool | None:
    """Whether a Function's backward is its forward's derivative, or None if that cannot be told."""

    def forward(*args: Argument) -> Argument:
        return forward_of(function, spare_context(args), args)

    try:
        with NoAccumulation():
            claimed, true = (_derivatives(fn, args, orders) for fn in (function.apply, forward))
    except RuntimeError:
        return None
    return not any((a - b).norm() > tolerance * b.norm() for a, b in zip(claimed, true, strict=True))


def _derivatives(fn: Callable[..., Argument], args: Sequence[Argument], orders: int) -> list[Tensor]:
    """The derivatives of a fixed, curved function of `fn`'s outputs, in which every term takes part."""
    args = tuple(graph.fresh(arg) if isinstance(arg, Tensor) else arg for arg in args)
    inputs = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
    if not inputs:
        return []
    with rewound(inputs[0].device):
        outputs = fn(*(arg.clone() if isinstance(arg, Tensor) else arg for arg in args))
    found: list[Tensor] = []
    for _ in range(orders):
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


def _place(function: type[Function]) -> str:
    code = inspect.unwrap(function.backward).__code__
    return f"{code.co_filename}:{code.co_firstlineno}"
