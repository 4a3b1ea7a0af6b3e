"""What a rule is, and the two ways in which it gives a node's results another derivative.

A rule runs just after its node, in a backward pass that records a graph. The node has then computed its
results by torch's own kernel. The rule either keeps those values and attaches a `closed_form` to them, or
replaces them by the vjp of a `rewritten` op.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.arrays import Argument, Context
from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.settings import autocast_off

Gradients: TypeAlias = Sequence[Tensor | None]
"""A node's cotangents, one for each output of its op; or its results, one for each operand. None is zero."""

Reason = Literal["missing", "nan", "third", "speed", "zeros"]
"""Why torch's own second derivative will not do. It is missing or wrong; it is NaN at some point; its own
derivative, the third, is wrong; it is slow; or it is zero, and torch sends that through the forward graph."""


class Rule(NamedTuple):
    """How to differentiate the results of one type of node.

    Attributes:
        gradients: From the node, its cotangents and its results, the same results with a better graph. It
            returns None to keep torch's. A result that is None stays so, and at least one is not.
        is_unrecorded: Whether the node runs with recording off, since torch would otherwise spell out its
            kernel in many ops. That is so only if its first output alone has a cotangent.
        is_eager: Whether it applies only outside `torch.func` and forward mode.
        applies: Whether a node needs it, where few of a common type do. The others are then not hooked. It
            reads no saved tensor, which would make a checkpoint run again.
        pays: Likewise, whether it saves more time than its own Python takes. It is asked on small critics.
    """

    gradients: Callable[[Node, Gradients, Gradients], Gradients | None]
    reason: Reason
    is_unrecorded: bool = False
    is_eager: bool = False
    applies: Callable[[Node], bool] | None = None
    pays: Callable[[Node], bool] | None = None


def is_eager() -> bool:
    """Whether a `closed_form` can be attached. It has no rule for `vmap` or for forward mode."""
    return not (private.in_transform() or private.in_forward_mode())


def has_large_output(node: Node) -> bool:
    return math.prod(node._input_metadata[0].shape) >= xp.SMALL


def rewritten(
    op: Callable[..., Tensor | Gradients], operands: Gradients, given: Gradients, results: Gradients
) -> Gradients:
    """A node's `results` again, as the vjp of `op`, which torch must differentiate well to any order.

    `operands` are the first of the node's own, in the order of its results.
    """
    found = vjp(op, operands, [result is not None for result in results[: len(operands)]], given)
    ours = [
        old if old is None else torch.zeros_like(old) if new is None else new.to(old.dtype)
        for old, new in zip(results, found, strict=False)
    ]
    return *ours, *results[len(ours) :]


def vjp(
    fn: Callable[..., Tensor | Gradients], operands: Gradients, wanted: Sequence[bool], cotangents: Gradients
) -> list[Tensor | None]:
    """The gradient of each of the `wanted` operands, with a graph if autograd is recording."""
    given = [cotangent for cotangent in cotangents if cotangent is not None]
    chosen = [operand for operand in itertools.compress(operands, wanted) if operand is not None]

    def of_chosen(*chosen: Tensor) -> list[Tensor]:
        remaining = iter(chosen)
        found = fn(*(next(remaining) if want else t for t, want in zip(operands, wanted, strict=True)))
        pairs = zip([found] if isinstance(found, Tensor) else found, cotangents, strict=False)
        return [y.to(g.dtype) for y, g in pairs if y is not None and g is not None]

    if not (chosen and given):
        return [None] * len(operands)
    records = torch.is_grad_enabled()
    with autocast_off(given[0].device):
        # A view sheds the wrapper of a `torch.func.vjp` that has returned. It also has a node of its own, so
        # the pass ends there even if one operand came from another.
        if private.in_transform():
            gradients = iter(torch.func.vjp(of_chosen, *[t.view_as(t) for t in chosen])[1](given))
        else:
            with torch.enable_grad():
                ends = [graph.tracked(t.view_as(t)) for t in chosen]
                live = [(y, g) for y, g in zip(of_chosen(*ends), given, strict=True) if y.requires_grad]
            if not live:
                return [None] * len(operands)
            outputs, starts = zip(*live, strict=True)
            gradients = iter(private.gradients(outputs, ends, starts, keep=records, record=records))
    return [next(gradients) if want else None for want in wanted]


def closed_form(
    results: Gradients,
    second: Callable[..., Gradients],
    first: Callable[..., Tensor | Gradients] | None,
    *tensors: Tensor | None,
) -> Gradients:
    """`results`, as a function of `tensors` whose vjp is `second(needs, *tangents, *tensors)`.

    `needs` says which of `tensors` require a gradient, and there is a tangent for each result. Where `second`
    cannot itself be differentiated, `first(*tensors)` computes the results in ops that can.
    """
    return _apply((second, first, 0), results, *tensors)


def linear_map(
    result: Tensor | None, transpose: Callable[..., Tensor], g: Tensor | None, *constants: Tensor
) -> Gradients:
    """`result`, linear in `g`, whose vjp is `transpose(tangent, *constants)`. No `g` is kept."""

    def second(needs: Sequence[bool], tangent: Tensor, *constants: Tensor) -> Gradients:
        return transpose(tangent, *constants), *[None] * len(constants)

    return _apply((second, None, 1), [result], g, *constants)


class PurepenClosedForm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, forms: Argument, results: Gradients, *tensors: Tensor | None) -> Gradients:
        *ctx.forms, unsaved = forms
        ctx.save_for_backward(*tensors[unsaved:])
        ctx.set_materialize_grads(False)
        return tuple([result if result is None else result.detach() for result in results])

    @staticmethod
    def backward(ctx: Context, *tangents: Tensor | None) -> Gradients:
        (second, first), needs, tensors = ctx.forms, ctx.needs_input_grad[2:], ctx.saved_tensors
        for tangent in tangents:
            if tangent is not None:
                break
        else:
            return (None,) * (2 + len(needs))
        if first and (
            torch.is_grad_enabled() or private.in_transform() or private.is_batched_cotangent(tangent)
        ):
            return None, None, *vjp(first, tensors, needs, tangents)
        if private.is_any_autocast_enabled():
            with autocast_off(tangent.device):
                return None, None, *second(needs, *tangents, *tensors)
        return None, None, *second(needs, *tangents, *tensors)


_apply = private.eager_apply(PurepenClosedForm)
