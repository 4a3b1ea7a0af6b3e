"""Layouts for which torch's CPU kernel gets the gradient of a batch or instance norm wrong.

An image can be channels-last in memory while an axis of size 1 has a stride that says otherwise, as after a
transpose from tokens. If one of the input and the cotangent is so, and the other is contiguous, the kernel
reads both in one order. It is always right if either has the usual channels-last strides.
"""

import functools
from collections.abc import Iterable, Sequence

from torch import Tensor

from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.rules.normalisation import batch
from purepen._torch.rules.rule import Gradients


def may_be_misread(shape: Sequence[int]) -> bool:
    """Of a batch norm's input. An instance norm is the batch norm of one sample with many channels."""
    return len(shape) > 3 and 1 in (shape[0], *shape[2:])


def mend(nodes: Iterable[Node]) -> None:
    """Give the norms among `nodes` a cotangent that is read rightly, in every pass from now on."""
    for node in [node for node in nodes if type(node) in batch.TYPES]:
        if not may_be_misread(private.output_shapes(node)[0]) or __name__ in node.metadata:
            continue
        if (x := private.saved_unless_packed(node, "input")) is None or x.is_cpu:
            hook = functools.partial(_readable, x is None or is_channels_last(x))
            node.metadata[__name__] = node.register_prehook(hook).id


def _readable(is_needed: bool, given: Gradients) -> Gradients | None:
    g = given[0]
    if g is None or not g.is_cpu or not (is_needed or is_channels_last(g)):
        return None
    return with_usual_strides(g), *given[1:]


def is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.permute(0, *range(2, x.ndim), 1).is_contiguous()


def with_usual_strides(x: Tensor) -> Tensor:
    """Those of channels-last. It is a view if `x` is so in memory."""
    last = x.permute(0, *range(2, x.ndim), 1)
    return last.reshape(-1).view(last.shape).permute(0, -1, *range(1, x.ndim - 1))
