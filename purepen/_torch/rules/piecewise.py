"""Piecewise-linear ops: rectifiers, pooling and padding. Their backward is a linear map of the cotangent.

Its derivative by the op's input is zero, and torch sends that zero back through the whole forward graph. With
the input detached there is nothing to send it to, and the forward graph can be freed. See `pruning.py`.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._torch import arrays as xp
from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.rules.common import layout_of
from purepen._torch.rules.rule import Gradients, Rule, is_eager, linear_map, rewritten

aten = torch.ops.aten


def _elementwise(
    kernel: Callable[..., Tensor], g: Tensor | None, results: Gradients, x: Tensor, *numbers: float
) -> Gradients:
    """The map is `kernel(g, x, *numbers)`, and its own transpose. On few elements, running it is cheapest."""
    if not _is_worth_a_function(x):
        return [kernel(g, x.detach(), *numbers)]
    return linear_map(results[0], lambda t, x: kernel(t, x, *numbers), g, x.detach())


def _is_worth_a_function(x: Tensor) -> bool:
    return not xp.is_small(x) and is_eager() and not private.is_tracing()


def _relu(node: Node, given: Gradients, results: Gradients) -> Gradients:
    return _elementwise(aten.threshold_backward.default, given[0], results, node._saved_result, 0)


def _threshold(node: Node, given: Gradients, results: Gradients) -> Gradients:
    return _elementwise(
        aten.threshold_backward.default, given[0], results, node._saved_self, node._saved_threshold
    )


def _hardtanh(node: Node, given: Gradients, results: Gradients) -> Gradients:
    bounds = node._saved_min_val, node._saved_max_val
    return _elementwise(aten.hardtanh_backward.default, given[0], results, node._saved_self, *bounds)


def _abs(node: Node, given: Gradients, results: Gradients) -> Gradients | None:
    x = node._saved_self
    return None if x.is_complex() else _elementwise(lambda g, x: g * x.sign(), given[0], results, x)


def _leaky_relu_in_place(node: Node, given: Gradients, results: Gradients) -> Gradients:
    numbers = node._saved_negative_slope, False
    return _elementwise(aten.leaky_relu_backward.default, given[0], results, node._saved_result, *numbers)


def _leaky_relu(node: Node, given: Gradients, results: Gradients) -> Gradients:
    """The rule under which both graphs keep only one byte for each element of a large input."""
    x, slope = node._saved_self.detach(), node._saved_negative_slope
    if not _is_worth_a_function(x):
        return [aten.leaky_relu_backward.default(given[0], x, slope, False)]

    def transpose(t: Tensor, is_positive: Tensor) -> Tensor:
        signs = is_positive.to(t.dtype)
        if torch.is_grad_enabled() or private.in_transform() or private.is_batched_cotangent(t):
            return aten.leaky_relu_backward.default(t, signs, slope, False)
        return aten.leaky_relu_backward.grad_input(t, signs, slope, False, grad_input=signs)

    # As bytes, which are widened several times faster than bools.
    is_positive = x.gt(0).view(torch.uint8)
    if private.keeps_graph():
        private.save_instead(node._raw_saved_self, is_positive, x.dtype)
    return linear_map(results[0], transpose, given[0], is_positive)


def source_of(node: Node) -> Tensor:
    """The tensor to which torch's own second derivative of one of these nodes would send its zeros."""
    return node._saved_self if hasattr(node, "_raw_saved_self") else node._saved_result


def _prelu(node: Node, given: Gradients, results: Gradients) -> Gradients | None:
    (g,), (by_x, by_slopes) = given, results
    if g is None or by_x is None or by_slopes is not None:
        return None
    return torch.where(node._saved_self > 0, g, g * node._saved_weight), None


def _linear(
    op: Callable[..., Tensor], node: Node, given: Gradients, results: Gradients, *kept: Tensor
) -> Gradients:
    """The rule for a node whose op, with its choices fixed, is `op(x, *kept)`."""
    if is_eager():
        return linear_map(results[0], op, given[0], *kept)
    return rewritten(op, [node._saved_self.detach(), *kept], given, [*results, *[None] * len(kept)])[:1]


def _average_pool(op: Callable[..., Tensor], node: Node, given: Gradients, results: Gradients) -> Gradients:
    windows = node._saved_kernel_size, node._saved_stride or node._saved_kernel_size, node._saved_padding
    flags = node._saved_ceil_mode, node._saved_count_include_pad, node._saved_divisor_override
    return _linear(lambda x: op(x, *windows, *flags), node, given, results)


def _adaptive_pool(
    op: Callable[..., Tensor], axes: int, node: Node, given: Gradients, results: Gradients
) -> Gradients:
    size = private.output_shapes(node)[0][-axes:]
    return _linear(lambda x: op(x, size), node, given, results)


def _max_pool(axes: int, node: Node, given: Gradients, results: Gradients) -> Gradients:
    return _linear(functools.partial(winners, axes), node, given, results, node._saved_result1)


def winners(axes: int, x: Tensor, indices: Tensor) -> Tensor:
    """The elements that a max pooling over the last `axes` chose, laid out as its `indices` are."""
    if indices.ndim != axes + 2 or layout_of(indices) == torch.contiguous_format:
        return x.reshape(*x.shape[:-axes], -1).gather(-1, indices.flatten(-axes)).view(indices.shape)
    x, indices = x.movedim(1, -1), indices.movedim(1, -1)
    return x.flatten(1, -2).gather(1, indices.flatten(1, -2)).view(indices.shape).movedim(-1, 1)


def _pad(mode: str, node: Node, given: Gradients, results: Gradients) -> Gradients:
    sides = private.saved(node, "padding")
    return _linear(lambda x: F.pad(x, sides, mode), node, given, results)


_GRADIENTS: dict[str, Callable[[Node, Gradients, Gradients], Gradients | None]] = {
    "ReluBackward0": _relu,
    "ThresholdBackward0": _threshold,
    "ThresholdBackward1": _threshold,
    "HardtanhBackward0": _hardtanh,
    "AbsBackward0": _abs,
    "LeakyReluBackward0": _leaky_relu,
    "LeakyReluBackward1": _leaky_relu_in_place,
    "PreluKernelBackward0": _prelu,
    "AvgPool2DBackward0": functools.partial(_average_pool, F.avg_pool2d),
    "AvgPool3DBackward0": functools.partial(_average_pool, F.avg_pool3d),
    "AdaptiveAvgPool2DBackward0": functools.partial(_adaptive_pool, F.adaptive_avg_pool2d, 2),
    "AdaptiveAvgPool3DBackward0": functools.partial(_adaptive_pool, F.adaptive_avg_pool3d, 3),
    **{f"MaxPool{n}DWithIndicesBackward0": functools.partial(_max_pool, n) for n in (2, 3)},
    **{f"AdaptiveMaxPool{n}DBackward0": functools.partial(_max_pool, n) for n in (2, 3)},
    **{f"ReflectionPad{n}DBackward0": functools.partial(_pad, "reflect") for n in (1, 2, 3)},
    **{f"ReplicationPad{n}DBackward0": functools.partial(_pad, "replicate") for n in (1, 2, 3)},
}
RULES = {name: Rule(gradients, "zeros") for name, gradients in _GRADIENTS.items()}
