"""Refuse the backward passes in which torch would drop part of a gradient without a word."""

import functools
import re
from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from purepen._core.errors import UnsupportedCritic
from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.compat import messages, private, trees
from purepen._torch.compat.patches import OURS
from purepen._torch.compat.private import Node

Gradients = Sequence[Tensor | None]


class RefusedByVmap(UnsupportedCritic):
    """The critic does something that `torch.func` does not allow."""


def is_native(node: Node) -> bool:
    """Whether it is one of torch's ops, and not an autograd Function in Python or C++."""
    return not isinstance(node, BackwardCFunction) and type(node).__name__ != "CppFunction"


def custom_nodes(nodes: Collection[Node]) -> list[Node]:
    """The nodes of other people's autograd Functions."""
    kinds = set(filter(_may_be_custom, set(map(type, nodes))))
    return (
        [node for node in nodes if type(node) in kinds and not node.name().startswith(OURS)] if kinds else []
    )


@functools.lru_cache(1024)
def _may_be_custom(kind: type) -> bool:
    name = kind.__name__
    return name == "CppFunction" or (issubclass(kind, BackwardCFunction) and not name.startswith(OURS))


class NoAccumulation(TorchFunctionMode):
    """Refuses a custom Function whose backward calls `backward()`, which would write the user's `.grad`."""

    def __init__(self) -> None:
        self._its_own: set[Tensor] = set()

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Arguments = (), kwargs: Keywords | None = None
    ) -> Argument:
        if func in private.SETTING_FLAG and not args[0].requires_grad:
            self._its_own.add(args[0])
        elif func in (Tensor.backward, torch.autograd.backward):
            outputs = trees.tensors(args[0])
            if not self._its_own.issuperset(graph.leaves_among(graph.nodes_behind(outputs))):
                raise UnsupportedCritic(
                    f"The backward of {_name(private.running_node())} calls backward() itself, which would "
                    "write to .grad during the call. If it is a checkpoint, use torch.utils.checkpoint."
                )
        return func(*args, **(kwargs or {}))


class CustomFunctions:
    """Checks on the custom Functions of one evaluation. A differentiable gradient must arrive at each."""

    def __init__(self) -> None:
        self._skipped: set[tuple[str, int]] = set()

    def check_first_pass(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            node.register_hook(functools.partial(self._after_first, _name(node), _edges(node)))

    def check_second_pass(self, nodes: Sequence[Node]) -> None:
        for node in nodes if self._skipped else ():
            node.register_hook(functools.partial(self._after_second, _name(node), _edges(node)))

    def _after_first(
        self, name: str, edges: list[tuple[Node, bool]], results: Gradients, given: Gradients
    ) -> None:
        if not torch.is_grad_enabled() or not any(g is not None and g.requires_grad for g in given):
            return
        refuse_unless_differentiable(private.running_node(), results)
        for position, (result, (parent, is_matrix)) in enumerate(zip(results, edges, strict=True)):
            is_skipped = result is None and is_matrix and not private.will_run(parent)
            if is_skipped and _computed_from(parent, results, given):
                self._skipped.add((name, position))

    def _after_second(
        self, name: str, edges: list[tuple[Node, bool]], results: Gradients, given: Gradients
    ) -> None:
        """The first pass has no use for a weight's gradient and may leave it out. This one may not."""
        for position, (result, (parent, _)) in enumerate(zip(results, edges, strict=True)):
            dropped = result is None and private.will_run(parent) and any(g is not None for g in given)
            if dropped and (name, position) in self._skipped:
                raise UnsupportedCritic(
                    f"critic_fn needs its weights' gradients during the call, but the backward of {name} "
                    "returned None for one. purepen takes both derivatives at once, so call it outside "
                    "any switch such as StyleGAN's no_weight_gradients()."
                )


def refuse_unless_differentiable(node: Node, results: Gradients) -> None:
    """Raise if a custom Function's node, run on cotangents that have a graph, gave results that have none."""
    for result, (parent, _) in zip(results, node.next_functions, strict=True):
        if result is None or not private.will_run(parent):
            continue
        if result.grad_fn is not None and result.grad_fn.name() == "torch::autograd::Error":
            raise no_second_derivative(f"{_name(node)}, which is marked once_differentiable,")
        if not result.requires_grad and xp.anywhere(result):
            raise no_second_derivative(f"{_name(node)}, whose backward is not differentiable,")


def _name(node: Node) -> str:
    return "a custom Function" if node is None else re.sub(r"(Generated)*Backward$", "", node.name())


def _edges(node: Node) -> list[tuple[Node, bool]]:
    """Each input's node, and whether the input has the two axes or more of a weight."""
    return [(parent, private.output_rank(parent, number) > 1) for parent, number in node.next_functions]


def _computed_from(parent: Node, results: Gradients, given: Gradients) -> bool:
    """Whether this backward itself, and not only its cotangent, used what `parent` made."""
    outside = [g.grad_fn for g in given if g is not None]
    return parent in graph.nodes_behind([result for result in results if result is not None], outside)


def no_second_derivative(culprit: str, *, is_kernel: bool = True) -> UnsupportedCritic:
    """The error for a missing second derivative. Only a custom Function or op `is_kernel`."""
    difference = 'second_derivative="difference" (close, for a smooth kernel) or ' if is_kernel else ""
    return UnsupportedCritic(
        f"critic_fn must be twice differentiable, but {culprit} has no second derivative. Replace it, or use "
        f'first derivatives only: {difference}kind="approx-r1" (in half precision, with a larger noise).'
    )


def explain_if_missing(error: RuntimeError) -> None:
    """Raise our account of it, if it is torch's complaint about a derivative that it does not implement."""
    if op := messages.op_without_derivative(error):
        raise no_second_derivative(op, is_kernel=messages.is_of_custom_op(error)) from error
