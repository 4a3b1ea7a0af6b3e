"""The ways in which the rules and the replacements meet an op, and the description of a test case."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.func import grad, vmap
from torch.overrides import TorchFunctionMode

import purepen
from purepen._torch.compat.private import without_dispatch
from purepen._torch.forward.ops import replacement_of
from purepen._torch.forward.table import ENTERED
from purepen._torch.rules.hooks import Hooks
from purepen._torch.rules.table import rules_for


class Replacing(TorchFunctionMode):
    """Applies the replacements, and notes which of them took a call."""

    def __init__(self):
        super().__init__()
        self.used = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in ENTERED:
            with self:
                return without_dispatch(func)(*args, **kwargs)
        replacement = replacement_of(func)
        result = replacement(*args, **kwargs) if replacement else NotImplemented
        if result is NotImplemented:
            return func(*args, **kwargs)
        self.used.add(func)
        return result


def replaced(fn):
    def call(*args):
        with Replacing():
            return fn(*args)

    return call


def hooks_behind(value):
    """The nodes that get a rule."""
    return Hooks(rules_for(is_last=False, prunes=False)).put_behind([value], 0)


def ruled(fn):
    """For `torch.func.grad`: `fn` with the replacements, and with the rules on the graph that it leaves."""

    def call(*args):
        value = replaced(fn)(*args)
        hooks_behind(value)
        return value

    return call


def in_a_batch_of_one(fn):
    return lambda *inputs: vmap(replaced(fn))(*(x[None] for x in inputs))[0]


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
        return tuple(torch.randn(batch + shape, generator=generator, dtype=dtype) for shape in self.shapes)


def case(fn, *shapes, **options):
    return Case(fn, shapes or ((3, 4),), **options)


def flat(*tensors):
    return torch.cat([(t.to_dense() if t.is_sparse else t).flatten() for t in tensors])


def score(output):
    """A scalar whose cotangent depends on the output and differs from entry to entry."""
    return (output.flatten() + torch.arange(output.numel(), device=output.device)).sin().sum()


def leaves(inputs):
    return [x if x.requires_grad else x.clone().requires_grad_() for x in inputs]


def natively(fn, inputs):
    """The gradients of the score, by torch alone."""
    inputs = leaves(inputs)
    return flat(*torch.autograd.grad(score(fn(*inputs)), inputs, materialize_grads=True))


def on_nodes(fn, inputs, by=purepen.autograd.grad):
    """The same with the rules, and with a graph."""
    inputs = leaves(inputs)
    return flat(*by(score(fn(*inputs)), inputs, create_graph=True, materialize_grads=True))


def by_hand(fn, inputs):
    return on_nodes(fn, inputs, torch.autograd.grad)


def by_func(fn, inputs):
    return flat(*grad(ruled(lambda *xs: score(fn(*xs))), tuple(range(len(inputs))))(*inputs))


def by_vmap(fn, inputs):
    return vmap(lambda *xs: by_func(fn, xs))(*(x[None] for x in inputs))[0]


def penalty_gradients(fn, inputs, way=on_nodes):
    """Second derivatives with respect to the inputs, and to a weight that follows the op."""
    inputs = leaves([x.detach() for x in inputs])
    weight = inputs[0].new_full((), 0.7).requires_grad_()
    penalty = weight * score(way(lambda *xs: weight * fn(*xs), inputs))
    return flat(*torch.autograd.grad(penalty, [*inputs, weight], materialize_grads=True))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)


def assert_matches_finite_differences(case, way=on_nodes):
    """The second derivative and the third, along one line."""
    point, direction = case.inputs(), case.inputs(seed=1)

    def derivatives(step):
        t = torch.tensor(step, dtype=torch.float64, requires_grad=True)
        found = [way(case.fn, [x + t * d for x, d in zip(point, direction, strict=True)]) @ flat(*direction)]
        for _ in range(2 if step == 0 else 1):
            found += purepen.autograd.grad(found[-1] + 0 * t**4, t, create_graph=True)
        return torch.stack(found).detach()

    step = 1e-6
    numerical = (derivatives(step) - derivatives(-step)) / (2 * step)
    torch.testing.assert_close(derivatives(0.0)[1:], numerical, rtol=1e-5, atol=1e-6)
