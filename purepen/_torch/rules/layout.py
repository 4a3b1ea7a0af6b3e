"""Keep a channels-last tensor so, through a rule and its derivatives. Convolutions and dropout follow it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from purepen._torch.arrays import Context
from purepen._torch.compat import private

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def layout_of(x: Tensor) -> torch.memory_format:
    """Channels-last if `x` is so, and is not contiguous as well."""
    if (layout := _CHANNELS_LAST.get(x.ndim)) is None or x.is_contiguous() or private.in_transform():
        return torch.contiguous_format
    return layout if x.is_contiguous(memory_format=layout) else torch.contiguous_format


class PurepenLayout(torch.autograd.Function):
    """`contiguous`, but its gradient goes back to the input's layout."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, to: torch.memory_format, back: torch.memory_format) -> Tensor:
        ctx.layouts = back, to
        ctx.set_materialize_grads(False)
        return x.clone(memory_format=to)

    @staticmethod
    def backward(ctx: Context, g: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if g is None else PurepenLayout.apply(g, *ctx.layouts), None, None


def on_contiguous(op: Callable[[Tensor], Tensor], x: Tensor, trial: Callable[[Tensor], Tensor]) -> Tensor:
    """`op` needs a contiguous tensor. Its derivatives keep the layout of `x`.

    Its result is laid out as torch's is on this device, which `trial` tries, since the critic may `view` it.
    """
    plain, layout = torch.contiguous_format, layout_of(x)
    if layout == plain:
        return op(x.contiguous())
    result = op(PurepenLayout.apply(x, plain, layout))
    return PurepenLayout.apply(result, layout, plain) if _is_kept(trial, x.ndim, x.device) else result


@functools.cache
def _is_kept(trial: Callable[[Tensor], Tensor], rank: int, device: torch.device) -> bool:
    with private.unobserved():
        return not trial(torch.ones([2] * rank, device=device).movedim(-1, 1)).is_contiguous()


class PurepenOverwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, y: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        ctx.set_materialize_grads(False)
        return x.copy_(y)

    @staticmethod
    def backward(ctx: Context, g: Tensor | None) -> tuple[None, Tensor | None]:
        return None, g


def overwritten(x: Tensor, y: Tensor) -> Tensor:
    """`x.copy_(y)`, whose backward would add contiguous zeros to a gradient that is channels-last."""
    is_plain = layout_of(x) == torch.contiguous_format or private.in_forward_mode()
    return x.copy_(y) if is_plain else PurepenOverwrite.apply(x, y)
