"""Batch norm, and instance norm, which torch runs as the batch norm of one sample with many channels.

`layer.py`'s formulas hold, with the means over all of a channel's numbers. The weight is constant there, so
torch's first-order kernel gives the sums.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._torch.arrays import widen
from purepen._torch.compat.private import NODE_TYPES, Node
from purepen._torch.rules.common import layout_of
from purepen._torch.rules.normalisation.common import first, gradients, standardised
from purepen._torch.rules.rule import Gradients, Rule, has_large_output, rewritten

_kernel = torch.ops.aten.native_batch_norm_backward.default


class BatchNorm:
    """A `common.Norm`, in training mode."""

    def spelled_out(self, x: Tensor, weight: Tensor | None, r: Tensor) -> Tensor:
        z = standardised(x, [0, *range(2, x.ndim)], r)
        return z if weight is None else z * _by_channel(weight, z)

    def bias_gradient(self, g: Tensor, like: Tensor) -> Tensor:
        return g.sum([0, *range(2, g.ndim)])

    def second(
        self, t: Tensor, g: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, r: Tensor, by_x: Tensor
    ) -> Gradients:
        # The CPU's kernels are fast on one layout only, and may misread an axis of size 1: see `layouts.py`.
        layout = torch.contiguous_format if 1 in x.shape else layout_of(x)
        t, g, x = (a.contiguous(memory_format=layout) for a in (t, g, x))
        mean, r = widen(mean), widen(r)
        zeros, ones = torch.zeros_like(mean), torch.ones_like(mean)
        gain = ones if weight is None else widen(weight)
        # By batch norm's own kernels, which work in float32 and need no wider copy of a half tensor.
        p, tz = _project(t, x, ones, mean, r, is_whole=True)
        gz, gp = _project(g, x, ones, mean, r)[1], _project(g, p, ones, zeros, ones)[1]
        of_x, *others = torch.stack([gain * gp * r, tz, gain * gz]).mul_(r * (-r.shape[0] / x.numel()))
        found = torch.native_batch_norm(x, of_x, None, mean, ones, False, 0.0, 0.0)[0]
        for part, factor in zip((by_x, p), others, strict=True):
            found.addcmul_(part, _by_channel(factor, x))
        return (p, found, None) if weight is None else (p.mul_(_by_channel(gain, x)), found, gp)


def _project(
    g: Tensor, x: Tensor, ones: Tensor, mean: Tensor, r: Tensor, *, is_whole: bool = False
) -> Sequence[Tensor]:
    """The input gradient under a weight of one, if it `is_whole`; and each channel's sum of `g * z`."""
    return _kernel(g, x, ones, None, None, mean, r, True, 0.0, (is_whole, True, False))[:2]


def _by_channel(numbers: Tensor, x: Tensor) -> Tensor:
    return numbers.to(x.dtype).view(-1, *[1] * (x.ndim - 2))


def is_training(node: Node) -> bool:
    """Whether a node of `NODES` normalised by the batch's own statistics."""
    return getattr(node, "_saved_training", "NoTraining" not in node.name() and "NoUpdate" not in node.name())


def _batch_norm(node: Node, given: Gradients, results: Gradients) -> Gradients | None:
    g, weight = given[0], node._saved_weight
    if g is None:
        return None
    if is_training(node):
        saved = node._saved_input, weight, node._saved_result1, node._saved_result2
        return gradients(BatchNorm(), g, results, *saved)
    if results[0] is None or results[1] is not None or results[2] is not None:
        return None
    # A gain. torch's own second derivative takes many ops for it, and holds on to the forward graph.
    epsilon = node._saved_eps if hasattr(node, "_saved_eps") else node._saved_epsilon
    gain = (widen(node._saved_running_var) + epsilon).rsqrt()
    gain = gain if weight is None else gain * weight
    return (g * gain.view(-1, *[1] * (g.ndim - 2))).to(results[0].dtype), None, None


def _gradient_by_torch(
    names: Sequence[str], node: Node, given: Gradients, results: Gradients
) -> Gradients | None:
    """The rule for a graph in which `torch.autograd.grad` has taken the first derivative already.

    `names` are those under which the node saves its first three operands, and then `r`.
    """
    if not getattr(node, "_saved_train", getattr(node, "_saved_update", True)):
        return None
    *operands, r = (getattr(node, f"_saved_{name}") for name in names)

    def gradient(one: Tensor, other: Tensor, weight: Tensor | None) -> Gradients:
        x, g = (one, other) if names[0] == "input" else (other, one)
        return first(BatchNorm(), g, given, x, weight, r)

    return rewritten(gradient, operands, given, results)


NODES = [
    *(f"{library}BatchNormBackward0" for library in ("Native", "Cudnn", "Miopen")),
    *(f"NativeBatchNormLegit{kind}" for kind in ("Backward0", "Backward1", "NoTrainingBackward0")),
    *(f"BatchNorm{kind}UpdateBackward0" for kind in ("With", "No")),
]
TYPES = {NODE_TYPES[name] for name in NODES if name in NODE_TYPES}
_GRADIENTS = {
    "NativeBatchNormBackwardBackward0": ("grad_out", "input", "weight", "save_invstd"),
    "CudnnBatchNormBackwardBackward0": ("input", "grad_output", "weight", "save_var"),
    "MiopenBatchNormBackwardBackward0": ("input", "grad_output", "weight", "save_var"),
    "BatchNormBackwardBackward0": ("grad_out", "input", "weight", "save_var"),
}
RULES = dict.fromkeys(NODES, Rule(_batch_norm, "third", pays=has_large_output)) | {
    name: Rule(functools.partial(_gradient_by_torch, saved), "missing") for name, saved in _GRADIENTS.items()
}
