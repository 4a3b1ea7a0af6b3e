"""What the rules have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from purepen._torch import arrays as xp
from purepen._torch import private


def tracked(x: Any) -> bool:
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


def fusable(x: Any) -> bool:
    """Whether a closed-form second derivative applies. They work in place, and in `x`'s own precision."""
    return tracked(x) and x.dtype not in xp.HALF and not private.in_transform() and not xp.autocasts(x)


def needed(ctx: Any, index: int) -> bool:
    """Whether this backward pass wants the gradient of input `index`, which only tensors precede."""
    return ctx.needs_input_grad[index] and private.will_run(ctx.next_functions[index][0])


def per_axis(value: int | Sequence[int], axes: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * axes if len(values) == 1 else values


def laid_out_like(x: Tensor, y: Tensor) -> Tensor:
    """`y`, channels-last if `x` is, as torch's op would leave it. Dropout's draws follow the layout."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    if (
        layout is None
        or private.in_transform()
        or x.is_contiguous()
        or not x.is_contiguous(memory_format=layout)
    ):
        return y
    return y.contiguous(memory_format=layout)


def autocast_operands(*operands: Tensor | None) -> list[Any]:
    """The operands of a convolution or matrix product, cast as autocast would."""
    first: Any = operands[0]
    if not xp.autocasts(first):
        return list(operands)
    dtype = torch.get_autocast_dtype(first.device.type)
    return [item if item is None or item.dtype == torch.float64 else item.to(dtype) for item in operands]


def backward_of_gradient(op: Callable[..., Tensor], g: Tensor, inputs: Sequence[Tensor], v: Tensor) -> Any:
    """The cotangents of `g` and `inputs` in `op`'s input gradient, by autograd alone.

    A critic that differentiates inside its forward pass needs a third derivative, which the closed forms
    do not have.
    """

    def gradient(g: Tensor, *inputs: Tensor) -> Tensor:
        return torch.func.vjp(op, *inputs)[1](g)[0]

    return torch.func.vjp(gradient, g, *inputs)[1](v)
