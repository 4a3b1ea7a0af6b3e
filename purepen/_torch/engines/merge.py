"""Let R1's passes carry the adversarial loss's gradient too.

When each sample has one score and samples do not interact, the loss's backward signal at a layer is the
input-gradient pass's, times the loss's derivative by that sample's score. So one weight gradient, taken
against `tangent + derivative * input`, serves both, and the loss needs no backward pass of its own.

That is used only when the forward graph proves it right: every node between input and score keeps samples
in their own rows, and parameters enter through convolutions and linear layers alone.
"""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._core.evaluation import Scores
from purepen._torch import arrays as xp
from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.rules.fast.layers import LossShare

# These keep rows whenever their operands have as many rows as their result.
_ROWWISE = re.compile(
    r"(Clone|Alias|ToCopy|View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Neg|Clamp|ClampMin|ClampMax"
    r"|LeakyReluBackward|ThresholdBackward|LeakyRelu|NativeDropout|Upsample\w+|PixelUnshuffle)Backward\d"
    r"|PurepenLinearMapBackward|PurepenRectifierBackward"
)
# These broadcast, so their operands need the result's rank as well.
_ELEMENTWISE = re.compile(r"(Add|Sub|Rsub|Mul|Div|Where|Maximum|Minimum)Backward\d")
# These keep rows unless they act on axis 0. The value: the saved arguments that name their axes.
_ALONG_AXES = {
    "SumBackward1": ("dim",),
    "MeanBackward1": ("dim",),
    "AmaxBackward0": ("dim",),
    "CatBackward0": ("dim",),
    "SliceBackward0": ("dim",),
    "SelectBackward0": ("dim",),
    "GatherBackward0": ("dim",),
    "TransposeBackward0": ("dim0", "dim1"),
}


class Merge:
    def __init__(self, scores: Tensor) -> None:
        self.scores = scores.detach().requires_grad_()
        self.share = LossShare()


def pays(data: Tensor, parameters: Sequence[Tensor]) -> bool:
    """Every layer then needs our own Function, which on a small critic costs more time than a pass."""
    return max(data.numel(), len(data) * sum(tensor.numel() for tensor in parameters) // 128) >= xp.SMALL


def arrange(merges: list[Merge], scores: Scores, x: Sequence[Tensor], nodes: Sequence[Node]) -> Scores:
    """The scores for the loss to use: cut from the graph if the layers will take over their gradient."""
    rows = x[0].shape[0]
    if not isinstance(scores, Tensor) or scores.shape[0] != rows or scores.numel() != rows:
        return scores
    live = _downstream_of(x, nodes)
    try:
        if scores.grad_fn not in live or not all(_keeps_rows(node, live, rows) for node in live):
            return scores
    except AttributeError:  # this torch's nodes do not show their shapes or arguments
        return scores
    merges.append(merge := Merge(scores))
    for node in live:
        if node.name() == "PurepenLayerBackward":
            node.share = merge.share
    return merge.scores


def prepare(merges: Sequence[Merge], value: Tensor, cotangent: Tensor | None) -> None:
    """Tell the layers the loss's derivative by each score."""
    if merges:
        scores = [merge.scores for merge in merges]
        found = torch.autograd.grad(value, scores, cotangent, retain_graph=True, materialize_grads=True)
        for merge, derivative in zip(merges, found, strict=True):
            merge.share.by_score = derivative.flatten()


def _downstream_of(x: Sequence[Tensor], nodes: Sequence[Node]) -> set[Node]:
    children: dict[Node, list[Node]] = {}
    for node in nodes:
        for parent, _ in node.next_functions:
            children.setdefault(parent, []).append(node)
    pending = [node for node in nodes if any(getattr(node, "variable", None) is leaf for leaf in x)]
    live = set(pending)
    while pending:
        fresh = [child for child in children.get(pending.pop(), ()) if child not in live]
        live.update(fresh)
        pending += fresh
    return live


def _keeps_rows(node: Node, live: set[Node], rows: int) -> bool:
    name, edges = node.name(), node.next_functions
    shape = private.output_shapes(node)[0]
    if shape[:1] != (rows,):
        return False
    if name == "PurepenLayerBackward":
        return not any(parent in live for parent, _ in edges[1:])
    if any(parent is not None and parent not in live for parent, _ in edges):
        return False
    ranks = [len(private.output_shapes(parent)[number]) for parent, number in edges if parent is not None]
    if not edges or _ROWWISE.fullmatch(name):
        return True
    if _ELEMENTWISE.fullmatch(name):
        return all(rank == len(shape) for rank in ranks)
    if name == "PermuteBackward0":
        return private.saved(node, "dims")[0] % len(shape) == 0
    if name == "ConstantPadNdBackward0":
        return len(private.saved(node, "pad")) < 2 * len(shape)
    axes = [axis for argument in _ALONG_AXES.get(name, ()) for axis in private.saved(node, argument)]
    return bool(axes) and all(axis % ranks[0] for axis in axes)
