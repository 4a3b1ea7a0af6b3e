"""Refuse a custom Function that has already run, if torch would get its second derivative wrong."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from purepen._core.errors import UnsupportedCritic
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.compat import private
from purepen._torch.compat.private import Node, pytree
from purepen._torch.distributed.ddp import refuse_sharded_activations
from purepen._torch.functions import checks
from purepen._torch.rules.rule import Gradients


@contextlib.contextmanager
def checked(nodes: Sequence[Node]) -> Iterator[None]:
    """Check each of these custom Functions as a pass that records a graph runs it."""
    with contextlib.ExitStack() as handles:
        for node in nodes:
            refuse_sharded_activations(node.name())
            handles.enter_context(node.register_prehook(_tracked))
            handles.enter_context(node.register_hook(_check))
        yield


def _tracked(given: Gradients) -> Gradients:
    """`once_differentiable` and its like show only on a cotangent that has a graph."""
    return tuple(
        graph.tracked(g) if g is not None and xp.is_inexact(g) and torch.is_grad_enabled() else g
        for g in given
    )


def _check(results: Gradients, given: Gradients) -> None:
    node = private.running_node()
    if torch.is_grad_enabled() and node.name() != "CompiledFunctionBackward":  # which torch refuses itself
        checks.refuse_unless_differentiable(node, results)
        _refuse_intermediates(node, results)


def _refuse_intermediates(node: Node, results: Gradients) -> None:
    """Raise if the node kept a value that its forward computed, which to autograd is a constant.

    Such a value has no graph, is not one of the operands that have none, has a row for each of an operand's
    or a number for each of its features, and takes more values than a mask does.
    """
    kept = [*getattr(node, "saved_tensors", ()), *pytree.tree_leaves(getattr(node, "__dict__", {}))]
    operands = sum(parent is None for parent, _ in node.next_functions)
    labels = {id(t) for t in kept if isinstance(t, Tensor) and t.dtype in (torch.int64, torch.int32)}
    operands = max(operands - len(labels), 0)
    shapes = [*(result.shape for result in results if result is not None), *private.output_shapes(node)]
    floats = [t for t in kept if xp.is_float(t) and not t.requires_grad and t.numel()]
    constants = {id(t) if t.shape in shapes else t.shape: t for t in floats}  # a filter and its flip are one
    if len(constants) <= operands:
        return
    suspects = [t for t in constants.values() if any(_may_be_of(t, shape) for shape in shapes)]
    masks = sum(not _is_graded(suspect) for suspect in suspects)
    if len(constants) - masks > operands and len(suspects) > masks:
        raise UnsupportedCritic(
            f"The backward of {node.name().removesuffix('Backward')} uses a value that its forward computed, "
            "which autograd takes for a constant, so its second derivative would be wrong. Compute the value "
            "in backward, from the saved inputs, and pass a true constant, such as noise, to apply; or let "
            "purepen.gradient_loss or penalty run the forward pass."
        )


def _may_be_of(constant: Tensor, shape: Sequence[int]) -> bool:
    rows = list(itertools.accumulate(shape, operator.mul))
    has_rows = constant.ndim > 0 and constant.shape[0] in rows and constant.numel() in rows
    return has_rows or (constant.squeeze().ndim == 1 and constant.numel() in shape)


def _is_graded(constant: Tensor) -> bool:
    if private.is_tracing() or constant.is_meta or xp.is_capturing(constant.device):
        return False
    return xp.anywhere((constant != constant.min()) & (constant != constant.max()) & (constant != 0))
