"""Whether a node of the forward graph keeps samples apart.

A tensor is *by sample* if its first axis is one equal run of rows for each sample, in order. That allows for
channels folded into the batch. A node *keeps rows* if scaling each sample's rows of its cotangent scales the
same sample's rows of its results, and no others. Common nodes show that by their shapes and arguments. Any
other native node can be asked.
"""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from purepen._torch.compat import private
from purepen._torch.compat.private import NODE_TYPES, Node
from purepen._torch.rules import piecewise
from purepen._torch.rules.normalisation import batch
from purepen._torch.rules.rule import Gradients

Metadata: TypeAlias = Any
"""The shape and dtype of one of a node's outputs."""


def _types(pattern: str) -> set[type]:
    return {kind for name, kind in NODE_TYPES.items() if re.fullmatch(pattern, name)}


_RESHAPING = _types(r"(View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze)Backward\d")
# These keep rows if their operands have the rank and the rows of their result.
_WITHIN_ROWS = _types(
    r"(Add|Sub|Rsub|Mul|Div|Neg|Where|MaskedFill|Maximum|Minimum|Clamp|ClampMin|ClampMax|Clone|Alias|ToCopy"
    r"|Expand|Slice|Bmm|NativeDropout|Convolution|Addmm|Upsample\w+|Pixel(Uns|S)huffle)Backward\d"
    r"|CopyBackwards|" + "|".join(piecewise.RULES)
)
# These keep rows unless they act on axis 0. The value: the saved arguments that name their axes.
_ALONG_AXES = {
    **dict.fromkeys(_types("(Sum|Mean)Backward1|(Amax|Gather|Cat|Split|Select)Backward0"), ("dim",)),
    NODE_TYPES["FlipBackward0"]: ("dims",),
    NODE_TYPES["TransposeBackward0"]: ("dim0", "dim1"),
}
(_MM,) = _types("MmBackward0")
PRODUCTS: dict[type, Sequence[int]] = {
    **dict.fromkeys(_types(r"(Mul|Mm|Bmm)Backward\d"), (0, 1)),
    **dict.fromkeys(_types(r"(Div|Convolution|PreluKernel)Backward\d") | batch.TYPES, (0,)),
    NODE_TYPES["AddmmBackward0"]: (1,),
}
"""The ops that are piecewise linear in the data only if that is one operand alone, at one of these places."""
UNSCALED = _types("(Add|Addmm|Mm|Convolution)Backward0")
_FACTORS = [sign * 2.0**power for power in range(16) for sign in (1, -1)]


def are_by_sample(tensors: Sequence[Metadata], samples: int) -> bool:
    """And real, since a complex product is not linear in the sense of `scaled`."""
    for tensor in tensors:
        if not (shape := tensor.shape) or not shape[0] or shape[0] % samples or tensor.dtype.is_complex:
            return False
    return True


def is_unscaled(node: Node) -> bool:
    """Whether a node of `UNSCALED` was given no `alpha` or `beta`."""
    return getattr(node, "_saved_alpha", 1) == getattr(node, "_saved_beta", 1) == 1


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


def plainly_keeps_rows(
    node: Node, outputs: Sequence[Metadata], operands: Sequence[Metadata], positions: Sequence[int]
) -> bool:
    """Whether it is piecewise linear and keeps the rows of these `operands`, which are at those `positions`.

    They and the `outputs` are by sample.
    """
    kind, shape = type(node), outputs[0].shape
    if kind in _RESHAPING:
        return True
    is_within = kind in _WITHIN_ROWS or (kind is _MM and positions == [0])
    for operand in operands:
        if (own := operand.shape)[0] != shape[0] or (is_within and len(own) != len(shape)):
            return False
    if is_within or kind in batch.TYPES:
        return is_within or not batch.is_training(node)
    if kind.__name__ == "PermuteBackward0":
        return private.saved(node, "dims")[0] % len(shape) == 0
    if kind.__name__ == "ConstantPadNdBackward0":
        return not any(private.saved(node, "pad")[2 * len(shape) - 2 :])
    axes = [axis for argument in _ALONG_AXES.get(kind, ()) for axis in private.saved(node, argument)]
    return bool(axes and operands) and all(axis % len(operands[0].shape) for axis in axes)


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
