"""Checks on the graph of a critic's forward pass."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from purepen._errors import UnsupportedCritic
from purepen._torch import private
from purepen._torch.private import Node

OURS = "Purepen"
"""The name of each of our autograd Functions starts so; `torch.func` keeps nothing else of a class."""


def nodes_behind(tensors: Iterable[Tensor]) -> list[Node]:
    nodes = list({tensor.grad_fn for tensor in tensors} - {None})
    seen = {None, *nodes}
    for node in nodes:
        for parent, _ in node.next_functions:  # type: ignore[union-attr]
            if parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


def custom_nodes(nodes: Sequence[Node]) -> list[Node]:
    """The nodes of other people's autograd Functions, in Python or C++."""
    return [
        node
        for node in nodes
        if (isinstance(node, BackwardCFunction) and not node.name().startswith(OURS))  # type: ignore[attr-defined]
        or type(node).__name__ == "CppFunction"
    ]


def insist_on_second_derivative(node: Node) -> None:
    """Raise if `node`'s backward pass turns a differentiable gradient into one that is not.

    torch would drop that part of the parameter gradient without a word, `once_differentiable` included.
    """
    name, parents = function_name(node), [parent for parent, _ in node.next_functions]

    def check(results: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
        if not torch.is_grad_enabled() or not any(g is not None and g.requires_grad for g in given):
            return
        for result, parent in zip(results, parents, strict=True):
            if result is None or not private.will_run(parent):
                continue
            if result.grad_fn is not None and result.grad_fn.name() == "torch::autograd::Error":
                raise no_second_derivative(f"{name}, which is marked once_differentiable,")
            if not result.requires_grad and bool(torch.func.debug_unwrap(result).any()):
                raise no_second_derivative(f"{name}, whose backward is not differentiable,")

    node.register_hook(check)


def function_name(node: Node) -> str:
    return re.sub(r"(Generated)*Backward$", "", node.name())


def no_second_derivative(culprit: str) -> UnsupportedCritic:
    return UnsupportedCritic(
        f"critic_fn must be twice differentiable, but {culprit} has no second derivative. Replace it, or use "
        'kind="approx-r1", which needs first derivatives only.'
    )


def missing_derivative(error: Any) -> UnsupportedCritic | None:
    """Our account of torch's complaint about a derivative that it does not implement."""
    native = r"derivative for '?([\w:. ]+?)'? is not implemented"
    found = re.search(rf"{native}|backward through (\S+) but no autograd formula", str(error))
    return no_second_derivative(found[1] or found[2]) if found else None
