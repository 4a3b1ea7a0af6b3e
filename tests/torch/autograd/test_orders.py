"""Each derivative that `purepen.autograd.grad` leads to is the finite difference of the one before."""

import pytest
import torch
from torch.nn import functional as F

from purepen._torch import arrays
from purepen.autograd import grad
from tests.torch.by_hand import data


def running(x):
    return x.new_zeros(4), x.new_full((4,), 2.0)


NORMS = {
    "layer": lambda x, w, b: F.layer_norm(x, (4,), w, b),
    "plain layer": lambda x, w, b: F.layer_norm(x * w, (4, 4), eps=0.1),
    "group": lambda x, w, b: F.group_norm(x, 2, w, b),
    "group, with its statistics": lambda x, w, b: (
        (found := torch.native_group_norm(x, w, b, 3, 4, 4, 2, 0.1))[0] * found[2].mean() + found[1].sum()
    ),
    "rms": lambda x, w, b: F.rms_norm(x, (4,), w),
    "batch": lambda x, w, b: F.batch_norm(x, *running(x), w, b, True),
    "plain batch": lambda x, w, b: F.batch_norm(x * w, None, None, training=True),
    "frozen batch": lambda x, w, b: F.batch_norm(x, *running(x), w, b),
    "batch, as it is traced": lambda x, w, b: torch._native_batch_norm_legit(x, w, b, True, 0.1, 1e-5)[0],
    "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
}
OTHERS = {
    "convolution": lambda x, w, b: F.conv1d(x, (w.outer(b) + x.mean())[..., None], b),
    "rectifiers": lambda x, w, b: F.leaky_relu(F.max_pool1d(x * w, 2).relu() - 0.5, 0.2),
    "activations": lambda x, w, b: F.gelu(F.silu(x * w)) + F.softplus(x + b).softmax(-2),
    "attention": lambda x, w, b: F.scaled_dot_product_attention((x * w)[None], x[None], (x + b)[None]),
}


def check_orders(op, functions, by_all):
    """With `functions[n]` for the derivative `n + 1`, by the data alone or `by_all` three tensors."""
    point, direction = ([data(3, 4, 4), data(4), data(4)] for _ in range(2))

    def last_two(step):
        tensors = [(t + step * way).requires_grad_() for t, way in zip(point, direction, strict=True)]
        value = op(*tensors).sin().sum()
        for function in functions:
            found = function(value, tensors if by_all else tensors[:1], create_graph=True, allow_unused=True)
            value = sum((g / 30).sin().sum() * 10 for g in found if g is not None)
        slopes = torch.autograd.grad(value, tensors, materialize_grads=True)
        return value.detach(), sum((slope * way).sum() for slope, way in zip(slopes, direction, strict=True))

    difference = (last_two(1e-7)[0] - last_two(-1e-7)[0]) / 2e-7
    torch.testing.assert_close(last_two(0)[1], difference, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("by_all", [False, True], ids=["by the data", "by the weights too"])
@pytest.mark.parametrize("order", [2, 3, 4])
@pytest.mark.parametrize("name", NORMS | OTHERS)
def test_every_order(name, order, by_all, monkeypatch):
    monkeypatch.setattr(arrays, "SMALL", 0)
    check_orders((NORMS | OTHERS)[name], [grad] * (order - 1), by_all)


@pytest.mark.parametrize("by_all", [False, True], ids=["by the data", "by the weights too"])
@pytest.mark.parametrize(
    "functions", [(grad, torch.autograd.grad), (torch.autograd.grad, grad)], ids=["first", "second"]
)
@pytest.mark.parametrize("name", NORMS)
def test_a_norms_third_derivative_is_right_if_either_pass_is_ours(name, functions, by_all):
    check_orders(NORMS[name], functions, by_all)


@pytest.mark.parametrize("name", NORMS | OTHERS)
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # by torch's forward mode
def test_forward_mode_over_the_gradient(name):
    op, (x, t), (w, b) = (NORMS | OTHERS)[name], data(2, 3, 4, 4), data(2, 4)

    def gradient(x):
        return grad(op(x, w, b).sin().sum(), x, create_graph=True)[0]

    expected = (gradient((x + 1e-6 * t).requires_grad_()) - gradient((x - 1e-6 * t).requires_grad_())) / 2e-6
    with (
        torch.autograd.forward_ad.dual_level(),
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    ):
        found = gradient(torch.autograd.forward_ad.make_dual(x.requires_grad_(), t))
        torch.testing.assert_close(
            torch.autograd.forward_ad.unpack_dual(found).tangent, expected, rtol=1e-5, atol=1e-6
        )
