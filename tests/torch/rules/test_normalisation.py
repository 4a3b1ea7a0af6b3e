"""The norms' closed forms, and a right third derivative for every spelling. torch's own is wrong."""

import pytest
import torch
from torch.nn import functional as F

import purepen
from tests.torch.critics.harness import quietly
from tests.torch.rules.compare import EAGER, assert_same_to_second_order, randn

NORMS = {
    "group": (lambda x, w, b: F.group_norm(x, 2, w, b), (6,)),
    "one group": (lambda x, w, b: F.group_norm(x, 1, w, b, 0.1), (6,)),
    "group, no bias": (lambda x, w, b: F.group_norm(x, 3, w), (6,)),
    "group, channels last": (lambda x, w, b: F.group_norm(x.movedim(-1, 1), 2, w, b), (4,)),
    "group, weight from the input": (lambda x, w, b: F.group_norm(x, 2, w * x.mean(), b * x.std()), (6,)),
    "instance": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), (6,)),
    "instance, weight from the input": (
        lambda x, w, b: F.instance_norm(x, weight=w * x.mean(), bias=b),
        (6,),
    ),
    "instance, plain": (lambda x, w, b: F.instance_norm(x).relu_(), (6,)),
    "layer": (lambda x, w, b: F.layer_norm(x, (4,), w, b), (4,)),
    "layer, two axes": (lambda x, w, b: F.layer_norm(x.transpose(1, 2), [6, 4], w), (6, 4)),
    "layer, plain": (lambda x, w, b: F.layer_norm(x, (5, 4)).mul_(2), (4,)),
    "layer, weight from the input": (lambda x, w, b: F.layer_norm(x, (4,), w * x.mean(), b * x.std()), (4,)),
}
BATCH_NORMS = {
    "affine": lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
    "plain": lambda x, w, b: F.batch_norm(x, None, None, training=True, eps=0.1).relu_(),
    "rows": lambda x, w, b: F.batch_norm(x[:, :, 0, 0], None, None, w, None, True),
    "channels last": lambda x, w, b: F.batch_norm(
        x.contiguous(memory_format=torch.channels_last), None, None, w, b, True
    ),
    "transposed": lambda x, w, b: F.batch_norm(x.mT, None, None, w, b, True).mT,
    "weight from the input": lambda x, w, b: F.batch_norm(x, None, None, w * x.mean(), b * x.std(), True),
    "frozen": lambda x, w, b: F.batch_norm(x, w.detach().cos(), b.detach().exp(), w, b).relu_(),
    "frozen and plain": lambda x, w, b: F.batch_norm(x, w.detach().cos(), b.detach().exp()),
    "statistics": lambda x, w, b: (
        F.batch_norm(x, mean := x.new_zeros(6), var := x.new_ones(6), w, b, True)
        * (mean + var)[:, None, None]
    ),
}


@pytest.mark.parametrize("name", NORMS)
def test_norm(name):
    fn, shape = NORMS[name]
    rule = {"group": "GroupNorm", "one": "GroupNorm", "instance": "BatchNorm", "layer": "LayerNorm"}
    x, rule = randn(3, 6, 5, 4) + 2, rule[name.split()[0].rstrip(",")]
    assert_same_to_second_order(fn, x, randn(*shape), randn(*shape), rule=rule)


@pytest.mark.filterwarnings("ignore:The critic uses batch norm")
@pytest.mark.parametrize("name", BATCH_NORMS)
def test_batch_norm(name):
    x = randn(3, 6, 5, 4) + 2
    assert_same_to_second_order(BATCH_NORMS[name], x, randn(6), randn(6), rule="BatchNorm", ways=EAGER)


# From the weight, the bias and the running statistics, the arguments after a (3, 4, 4) input.
ARGUMENTS = {
    F.group_norm: lambda w, b, *_: (2, w, b),
    torch.group_norm: lambda w, b, *_: (2, w, b, 0.1, False),
    torch.native_group_norm: lambda w, b, *_: (w, b, 3, 4, 4, 2, 0.1),
    F.layer_norm: lambda w, b, *_: ((4,), w, b),
    torch.layer_norm: lambda w, b, *_: ((4, 4),),
    torch.native_layer_norm: lambda w, b, *_: ((4,), w, b, 0.1),
    F.rms_norm: lambda w, b, *_: ((4,), w),
    torch.rms_norm: lambda w, b, *_: ((4,), w, 0.1),
    F.batch_norm: lambda w, b, *running: (*running, w, b, True),
    torch.batch_norm: lambda w, b, *running: (w, b, *running, True, 0.3, 0.1, False),
    torch.native_batch_norm: lambda w, b, *running: (w, b, *running, True, 0.3, 0.1),
    F.instance_norm: lambda w, b, *running: (*running, w, b),
    torch.instance_norm: lambda w, b, *running: (w, b, *running, True, 0.3, 0.1, False),
}
every_spelling = pytest.mark.parametrize("op", ARGUMENTS, ids=lambda op: f"{op.__module__}.{op.__name__}")


def energy(op, w, x):
    y = op((x * w).tanh(), *ARGUMENTS[op](w, w.cos(), *torch.ones(2, 4, dtype=x.dtype)))
    return (y[0] if isinstance(y, tuple) else y).sin().sum((1, 2))


@every_spelling
def test_a_critic_that_differentiates_inside(op):
    def force(w, x):
        return torch.autograd.grad(energy(op, w, x).sum(), x, create_graph=True)[0].sin().sum((1, 2))

    x = randn(3, 4, 4)
    with quietly():
        assert torch.autograd.gradcheck(
            lambda w: purepen.penalty(force, w, x, kind="r1"), randn(4).requires_grad_()
        )


@every_spelling
def test_a_second_gradient_inside_torch_func(op):
    x, w, v = randn(3, 4, 4), *randn(2, 4)
    gradient = torch.func.grad(lambda w: purepen.penalty(lambda w, x: energy(op, w, x), w, x, kind="r1"))
    with quietly():
        found = torch.func.grad(lambda w: gradient(w) @ v)(w)
        expected = (gradient(w + 1e-6 * v) - gradient(w - 1e-6 * v)) / 2e-6
    assert (found - expected).norm() < 1e-6 * expected.norm()
