"""What the fast rules have in common."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument, Context
from purepen._torch.compat import private

Sizes: TypeAlias = int | Sequence[int]
"""A size for each spatial axis, or one for all."""


def tracked(x: Tensor) -> bool:
    """Whether autograd is recording what happens to `x`, a dense real tensor with something in it."""
    return (
        isinstance(x, Tensor)
        and x.requires_grad
        and torch.is_grad_enabled()
        and x.is_floating_point()
        and x.layout is torch.strided
        and not x.is_nested
        and x.numel() > 0
    )


def fusable(x: Tensor) -> bool:
    """Whether a closed-form second derivative applies. They work in place."""
    return tracked(x) and not private.in_transform()


def as_autocast_has_it(trial: Function, x: Tensor, *others: Tensor | None) -> list[Argument]:
    """In float32, if autocast would run the op so. Each device has its own list, so `trial` tries the op."""
    if (dtype := xp.autocast_dtype(x.device.type)) and _is_widened(trial, x.device, dtype):
        return [tensor if tensor is None else xp.widen(tensor) for tensor in (x, *others)]
    return [x, *others]


@functools.cache
def _is_widened(trial: Function, device: torch.device, dtype: torch.dtype) -> bool:
    with private.unobserved():
        return trial(torch.ones(1, 2, 2, dtype=dtype, device=device)).dtype == torch.float32


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """In a new tensor, of float32 at least."""
    return a.float().mul_(b) if a.dtype in xp.HALF else a * b


def has_large_input(input: Tensor, *args: object, **kwargs: object) -> bool:
    return not xp.is_small(input)


def needed(ctx: Context, index: int) -> bool:
    """Whether this backward pass wants the gradient of input `index`, which only tensors precede."""
    return ctx.needs_input_grad[index] and private.will_run(ctx.next_functions[index][0])


def per_axis(value: Sizes, axes: int) -> list[int]:
    values: list[Argument] = list(value) if isinstance(value, tuple | list) else [value]
    return values * axes if len(values) == 1 else values


def autocast_operands(*operands: Tensor | None) -> list[Argument]:
    """The operands of a convolution or matrix product, cast as autocast would."""
    first = operands[0]
    if first is None or (dtype := xp.autocast_dtype(first.device.type)) is None:
        return list(operands)
    return [item if item is None or item.dtype == torch.float64 else item.to(dtype) for item in operands]


def backward_of_gradient(
    op: Callable[..., Tensor], g: Tensor, inputs: Sequence[Tensor], v: Tensor
) -> tuple[Tensor, ...]:
    """The cotangents of `g` and `inputs` in `op`'s input gradient, by autograd alone.

    A critic that differentiates inside its forward pass needs a third derivative, which the closed forms
    do not have.
    """

    def gradient(g: Tensor, *inputs: Tensor) -> Tensor:
        return torch.func.vjp(op, *inputs)[1](g)[0]

    return torch.func.vjp(gradient, g, *inputs)[1](v)
