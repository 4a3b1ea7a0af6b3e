"""Every spelling of the norm layers: torch's value and statistics, and a right third derivative."""

import pytest
import torch
from torch.nn import functional as F

import purepen
from purepen._torch.rules.rewrites.normalisation import RULES
from tests.torch.critics.harness import quietly
from tests.torch.rules.rewrites.harness import assert_same

# From the weight, the bias and the running statistics, the arguments after a (3, 4, 4) input.
REWRITES = {op: rule.replacement for rule in RULES for op in rule.ops}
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


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def test_every_entry_has_a_case():
    assert set(REWRITES) == set(ARGUMENTS)


@every_spelling
def test_results_and_running_statistics_are_torchs(op):
    x, (w, b), running = randn(3, 4, 4), randn(2, 4), randn(2, 4).exp()
    ours, theirs = running.clone(), running.clone()
    assert_same(REWRITES[op](x, *ARGUMENTS[op](w, b, *ours)), op(x, *ARGUMENTS[op](w, b, *theirs)))
    assert_same(ours, theirs)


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
