"""The input gradient of a strided first convolution on a CPU, where torch's kernel is slow.

That kernel fills its vector lanes with input channels, of which an image has one or three. A rule runs only
after its node, so the backward pass stops short of this one.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._torch import arrays as xp
from purepen._torch.compat import private
from purepen._torch.compat.private import NODE_TYPES, Node
from purepen._torch.graph import Subgraph
from purepen._torch.rules.common import layout_of
from purepen._torch.rules.convolution import Convolution, convolution_of
from purepen._torch.rules.rule import Rule

_CONVOLUTION, _COPY = NODE_TYPES["ConvolutionBackward0"], NODE_TYPES["CloneBackward0"]
_MOST_CHANNELS = 8


def first_layer(part: Subgraph, x: Sequence[Tensor]) -> Node | None:
    """The node of such a convolution, if nothing else in the graph uses `x`."""
    if len(x) > 1 or not x[0].is_cpu or x[0].ndim < 3:
        return None
    (node,) = part.edges(x)
    while type(node) is not _CONVOLUTION:
        users = [user for user, parents in part.parents.items() for parent in parents if parent is node]
        is_input = len(users) == 1 and users[0].next_functions[0][0] is node
        if not is_input or type(node := users[0]) not in (_COPY, _CONVOLUTION):
            return None
    is_large = private.is_tracing() or math.prod(private.output_shapes(node)[0]) >= xp.SMALL // 4
    return node if is_large and is_slow(convolution_of(node), x[0]) else None


def is_slow(layer: Convolution, x: Tensor) -> bool:
    """Whether torch's kernel for its input gradient is."""
    is_plain = not layer.transposed and layer.groups == 1 and max(layer.dilation) == 1
    is_strided = max(layer.stride) > 1 and len(layer.stride) == x.ndim - 2
    return x.is_cpu and is_plain and is_strided and x.shape[1] <= _MOST_CHANNELS


def input_gradient(node: Node, rule: Rule, g: Tensor, x: Tensor) -> Tensor:
    """The `first_layer`'s input gradient for the cotangent `g`, with the graph that its `rule` gives it."""
    with torch.no_grad():
        by_x = _by_phase(node, g, x)
    with torch.enable_grad():
        found, *_ = rule.gradients(node, [g], [by_x, None, None]) or [None]
    assert found is not None
    return found


def _by_phase(node: Node, g: Tensor, x: Tensor) -> Tensor:
    """The input gradient, by one unstrided convolution with a channel for each phase of the stride."""
    stride, padding, *_ = convolution_of(node)
    axes, channels, weight = len(stride), x.shape[1], weight_by_phase(node._saved_weight, stride)
    ones, zeros, reach = [1] * axes, [0] * axes, [taps - 1 for taps in weight.shape[2:]]
    weight = weight.flip(tuple(range(2, weight.ndim))).transpose(0, 1).contiguous()
    phases = torch.convolution(g, weight, None, ones, reach, ones, False, zeros, 1)

    sizes = [size * step for size, step in zip(phases.shape[2:], stride, strict=True)]
    order = [axis for index in range(axes) for axis in (2 + axes + index, 2 + index)]
    phases = phases.unflatten(1, (channels, *stride))
    if layout_of(g) == torch.contiguous_format:
        padded = phases.permute(0, 1, *order).reshape(-1, channels, *sizes)
    else:
        padded = phases.permute(0, *order, 1).reshape(-1, *sizes, channels).movedim(-1, 1)
    crop = [(-pad, pad + size - full) for pad, size, full in zip(padding, x.shape[2:], sizes, strict=True)]
    return F.pad(padded, [side for pair in reversed(crop) for side in pair])


def weight_by_phase(weight: Tensor, stride: Sequence[int]) -> Tensor:
    """The weight of the unstrided convolution that gives the same output on `phases_as_channels`."""
    taps = [math.ceil(size / step) for size, step in zip(weight.shape[2:], stride, strict=True)]
    return phases_as_channels(weight, stride, [0] * len(stride), taps)


def phases_as_channels(
    tensor: Tensor, stride: Sequence[int], before: Sequence[int], lengths: Sequence[int]
) -> Tensor:
    """Padded to `lengths` strides along each axis, with each phase of the stride as a channel."""
    sides: list[int] = []
    split: list[int] = []
    for size, step, pad, length in zip(tensor.shape[2:], stride, before, lengths, strict=True):
        sides[:0] = pad, length * step - size - pad
        split += length, step
    phases = F.pad(tensor, sides).reshape(*tensor.shape[:2], *split)
    phases = phases.permute(0, 1, *range(3, phases.ndim, 2), *range(2, phases.ndim, 2))
    return phases.contiguous().flatten(1, 1 + len(stride))
