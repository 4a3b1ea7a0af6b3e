"""A mode that applies the rewrites, and the description of a test case."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from purepen._torch.compat.private import HigherOrderOperator
from purepen._torch.rules.table import rules_for

# Attention and the linear layer are tested with their faster twins.
REWRITES = {
    op: rule.replacement
    for op, rule in rules_for(2, fast=False).items()
    if op not in (F.scaled_dot_product_attention, F.linear) and not isinstance(op, HigherOrderOperator)
}


class Rewriting(TorchFunctionMode):
    """Applies the table, and notes which entries took a call."""

    def __init__(self):
        super().__init__()
        self.used = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = REWRITES[func](*args, **kwargs) if func in REWRITES else NotImplemented
        if result is NotImplemented:
            return func(*args, **kwargs)
        self.used.add(func)
        return result


def rewritten(fn):
    def call(*args):
        with Rewriting():
            return fn(*args)

    return call


@dataclass(frozen=True)
class Case:
    """A function of float tensors with these shapes, which returns one tensor."""

    fn: Callable
    shapes: tuple
    # False where the op's gradient is by design not its value's derivative.
    true_gradient: bool = True
    on_meta: bool = True

    def inputs(self, *batch, seed=0, dtype=torch.float64):
        generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
        return tuple(torch.randn(*batch, *shape, generator=generator, dtype=dtype) for shape in self.shapes)


def case(fn, *shapes, **options):
    return Case(fn, shapes or ((3, 4),), **options)


def flat(*tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def score(output):
    """A scalar whose cotangent depends on the output and differs from entry to entry."""
    return (output.flatten() + torch.arange(output.numel(), device=output.device)).sin().sum()


def value_and_gradients(fn, inputs, create_graph=False):
    inputs = [x if x.requires_grad else x.clone().requires_grad_() for x in inputs]
    value = fn(*inputs)
    gradients = torch.autograd.grad(score(value), inputs, create_graph=create_graph, materialize_grads=True)
    return value, tuple(gradient.to_dense() for gradient in gradients)


def penalty_gradients(fn, inputs):
    """Second derivatives with respect to the inputs, and to a weight that follows the op."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    weight = inputs[0].new_full((), 0.7).requires_grad_()
    _, gradients = value_and_gradients(lambda *xs: weight * fn(*xs), inputs, create_graph=True)
    return torch.autograd.grad(weight * score(flat(*gradients)), [*inputs, weight], materialize_grads=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)
