"""Pooling and padding, as linear maps.

Their backward kernels take the input only for its shape, yet torch differentiates them by it and sends the
resulting zeros back through the forward graph.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument, Context
from purepen._torch.compat import private
from purepen._torch.rules.fast.common import Sizes, has_large_input, per_axis, tracked
from purepen._torch.rules.layout import layout_of
from purepen._torch.rules.rule import Rule

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class LinearMap:
    """`op(x, *options)`, and the kernel `adjoint(g, x, *adjoint_options)` for its input gradient."""

    op: Callable[..., Tensor]
    options: tuple[object, ...]
    adjoint: Callable[..., Tensor]
    adjoint_options: tuple[object, ...]


class PurepenLinearMap(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, linear: LinearMap) -> Tensor:
        return linear.op(x, *linear.options)

    @staticmethod
    def setup_context(ctx: Context, inputs: tuple[Tensor, LinearMap], output: Tensor) -> None:
        ctx.shape, ctx.memory_format, ctx.linear = inputs[0].shape, layout_of(inputs[0]), inputs[1]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Context, g: Tensor | None) -> tuple[Tensor | None, None]:
        if g is None:
            return None, None
        # The kernel reads a shape and a layout from it. A broadcast number will do for the usual layout.
        size = () if ctx.memory_format == torch.contiguous_format else ctx.shape
        shaped = torch.empty(size, dtype=g.dtype, device=g.device, memory_format=ctx.memory_format).expand(
            ctx.shape
        )
        return ctx.linear.adjoint(g, shaped, *ctx.linear.adjoint_options), None

    @staticmethod
    def vmap(info: object, in_dims: tuple[int, None], x: Tensor, linear: LinearMap) -> tuple[Tensor, int]:
        return torch.vmap(lambda one: linear.op(one, *linear.options), in_dims[0])(x), 0


def _covered(x: Tensor, axes: int) -> bool:
    """Autocast runs some of these ops in float32, which their adjoints would not know."""
    return tracked(x) and x.ndim == axes + 2 and not (x.dtype in xp.HALF and xp.autocasts(x) and axes == 3)


def avg_pool(
    axes: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if not _covered(input, axes):
        return NotImplemented
    kernel, step, pad = (per_axis(size, axes) for size in (kernel_size, stride or kernel_size, padding))
    flags = (ceil_mode, count_include_pad, divisor_override)
    if axes == 1:
        return avg_pool(2, input.unsqueeze(2), [1, *kernel], [1, *step], [0, *pad], *flags).squeeze(2)
    op, options = f"avg_pool{axes}d", (kernel, step, pad, *flags)
    return private.apply(
        PurepenLinearMap,
        input,
        LinearMap(getattr(F, op), options, getattr(aten, f"{op}_backward").default, options),
    )


def adaptive_avg_pool(axes: int, input: Tensor, output_size: Sizes) -> Tensor:
    sizes = per_axis(output_size, axes)
    if not _covered(input, axes) or all(size == 1 for size in sizes):  # torch takes a mean for that
        return NotImplemented
    if axes == 1:
        return adaptive_avg_pool(2, input.unsqueeze(2), [1, *sizes]).squeeze(2)
    op = f"adaptive_avg_pool{axes}d"
    return private.apply(
        PurepenLinearMap, input, LinearMap(getattr(F, op), (sizes,), getattr(aten, f"_{op}_backward"), ())
    )


def max_pool(axes: int, with_indices: Function, input: Tensor, *args: Argument, **kwargs: Argument) -> Tensor:
    """The winners, gathered."""
    if not tracked(input) or input.ndim != axes + 2:
        return NotImplemented
    kwargs.pop("return_indices", None)
    _, indices = with_indices(input.detach(), *args, **kwargs)
    if layout_of(indices) == torch.contiguous_format:
        return input.flatten(2).gather(2, indices.flatten(2)).view(indices.shape)
    input, indices = input.movedim(1, -1), indices.movedim(1, -1)
    return input.flatten(1, -2).gather(1, indices.flatten(1, -2)).view(indices.shape).movedim(-1, 1)


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    axes, name = len(pad) // 2, {"reflect": "reflection", "replicate": "replication"}.get(mode)
    if name is None or value or not 1 <= axes <= 3 or not _covered(input, axes) or xp.autocasts(input):
        return NotImplemented
    adjoint = getattr(aten, f"{name}_pad{axes}d_backward")
    return private.apply(PurepenLinearMap, input, LinearMap(F.pad, (list(pad), mode), adjoint, (list(pad),)))


def _rules(axes: int) -> list[Rule]:
    average, adaptive = (getattr(F, f"{name}avg_pool{axes}d") for name in ("", "adaptive_"))
    kernel = f"avg_pool{max(axes, 2)}d_backward"  # one axis goes through the kernel for two
    rules = [
        Rule(
            [average],
            functools.partial(avg_pool, axes),
            "speed",
            pays=has_large_input,
            prunes=True,
            kernels=[kernel],
        ),
        Rule(
            [adaptive], functools.partial(adaptive_avg_pool, axes), "speed", kernels=[f"_adaptive_{kernel}"]
        ),
    ]
    for name, homes in ((f"max_pool{axes}d", (F, torch)), (f"adaptive_max_pool{axes}d", (F,))):
        replacement = functools.partial(max_pool, axes, getattr(F, f"{name}_with_indices"))
        rules.append(Rule([getattr(home, name) for home in homes], replacement, "speed"))
    return rules


_PADS = [f"{name}_pad{axes}d_backward" for name in ("reflection", "replication") for axes in "123"]
RULES = [
    rule._replace(is_flat=True)
    for rule in (Rule([F.pad], pad, "speed", kernels=_PADS), *_rules(1), *_rules(2), *_rules(3))
]
