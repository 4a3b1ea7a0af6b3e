"""Whether a node of the forward graph keeps samples apart.

A tensor is *by sample* if its first axis is one equal run of rows for each sample, in order. That allows for
channels folded into the batch. A node *keeps rows* if scaling each sample's rows of its cotangent scales the
same sample's rows of its results, and no others. Common nodes show that by their shapes and arguments. Any
other native node can be asked.
"""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.functions.checks import Gradients

_RESHAPING = re.compile(r"(View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze)Backward\d")
# These keep rows if their operands have the rank and the rows of their result.
_WITHIN_ROWS = re.compile(
    r"(Add|Sub|Rsub|Mul|Div|Neg|Where|MaskedFill|Maximum|Minimum|Clamp|ClampMin|ClampMax|Clone|Alias|ToCopy"
    r"|Expand|Slice|Bmm|NativeDropout|LeakyReluBackward|ThresholdBackward|Upsample\w+|Pixel(Uns|S)huffle)"
    r"Backward\d"
    r"|torch::autograd::CopyBackwards|Purepen(Layer|Layout|LinearMap|Overwrite|Rectifier)Backward"
)
# These keep rows unless they act on axis 0. The value: the saved arguments that name their axes.
_ALONG_AXES = {
    **dict.fromkeys(("SumBackward1", "MeanBackward1", "AmaxBackward0", "GatherBackward0"), ("dim",)),
    **dict.fromkeys(("CatBackward0", "SplitBackward0", "SelectBackward0"), ("dim",)),
    "FlipBackward0": ("dims",),
    "TransposeBackward0": ("dim0", "dim1"),
}
_FACTORS = [sign * 2.0**power for power in range(16) for sign in (1, -1)]


def are_by_sample(shapes: Sequence[tuple[int, ...]], samples: int) -> bool:
    return all(shape and shape[0] and shape[0] % samples == 0 for shape in shapes)


def scaled(tensor: Tensor, factors: Tensor) -> Tensor:
    """Each sample's rows, times its factor."""
    return tensor * of_rows(factors, tensor).view(-1, *[1] * (tensor.ndim - 1))


def of_rows(factors: Tensor, tensor: Tensor) -> Tensor:
    factors = factors.to(tensor.device, tensor.dtype)
    return (
        factors
        if tensor.shape[0] == factors.shape[0]
        else factors.repeat_interleave(tensor.shape[0] // factors.shape[0])
    )


def plainly_keeps_rows(node: Node, operands: Sequence[tuple[int, ...]]) -> bool:
    """`operands` are the shapes of those that depend on the data. They and the results are by sample."""
    name, shape = node.name(), private.output_shapes(node)[0]
    if _RESHAPING.fullmatch(name):
        return True
    if any(operand[0] != shape[0] for operand in operands):
        return False
    if _WITHIN_ROWS.fullmatch(name):
        return all(len(operand) == len(shape) for operand in operands)
    if name == "PermuteBackward0":
        return private.saved(node, "dims")[0] % len(shape) == 0
    if name == "ConstantPadNdBackward0":
        return not any(private.saved(node, "pad")[2 * len(shape) - 2 :])
    axes = [axis for argument in _ALONG_AXES.get(name, ()) for axis in private.saved(node, argument)]
    return bool(axes) and all(axis % len(operands[0]) for axis in axes)


@torch.no_grad()
def is_seen_to_keep_rows(node: Node, given: Gradients, results: Gradients, samples: int) -> bool:
    """Run a native node again, on its cotangents scaled by sample, and compare with the `results` it gave.

    The factors are powers of two, so that no rounding differs, and any two samples differ in some round.
    """
    period = 1
    while period < samples:
        factors = torch.tensor([_FACTORS[n // period % len(_FACTORS)] for n in range(samples)], device="cpu")
        again = node(*(None if g is None else scaled(g, factors) for g in given))
        for result, other in zip(results, again if isinstance(again, tuple) else [again], strict=True):
            if result is not None and not torch.equal(
                scaled(result, factors), other.sum_to_size(result.shape).to(result.dtype)
            ):
                return False
        period *= len(_FACTORS)
    return True
