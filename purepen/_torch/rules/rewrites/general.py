"""The general rule: a node's results are the vjp of its op, spelled out on what the node saved."""

from collections.abc import Callable

import torch
from torch import Tensor

from purepen._torch.arrays import Argument
from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.rules.rule import Gradients, Reason, Rule, rewritten


def saved(node: Node, name: str) -> Argument:
    """An argument of the node's op. torch hands out a negative integer as an unsigned one."""
    value = getattr(node, f"_saved_{name}")
    if type(value) is int:
        return private.saved(node, name)[0]
    return private.saved(node, name) if type(value) is tuple else value


def rewrite(
    op: Callable[..., Tensor | Gradients], reason: Reason, names: str, when: Callable[..., bool] | None = None
) -> Rule:
    """The rule that differentiates `op` in the place of a node's own op.

    Args:
        op: Takes the saved arguments with these `names`. Those that have a gradient come first, in the order
            of the node's results.
        when: From the same arguments, whether the rule is needed.
    """

    def gradients(node: Node, given: Gradients, results: Gradients) -> Gradients | None:
        arguments = [saved(node, name) for name in names.split()]
        if when and not when(*arguments):
            return None
        operands, settings = arguments[: len(results)], arguments[len(results) :]
        return rewritten(lambda *operands: op(*operands, *settings), operands, given, results)

    return Rule(gradients, reason)


def is_real(x: Tensor, *_: object) -> bool:
    return not x.is_complex()


def away_from(singular: Tensor, op: Callable[[Tensor], Tensor], x: Tensor, harmless: float = 1) -> Tensor:
    """`op(x)`, with its value and every derivative zero at the `singular` entries."""
    return torch.where(singular, 0, op(torch.where(singular, harmless, x)))


def safe_sqrt(square: Tensor) -> Tensor:
    return away_from(square <= 0, torch.sqrt, square)
