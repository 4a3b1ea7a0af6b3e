"""The closed forms in half precision: they have torch's dtypes, and are no less accurate."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import purepen
from tests.torch.rules.compare import as_if_large, rules_reached

LAYERS = {
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "tanh gelu": lambda: nn.GELU("tanh"),
    "softplus": lambda: nn.Softplus(2),
    "softmax": lambda: nn.Softmax(-1),
    "softmax to float32": lambda: lambda x: F.softmax(x, -1, dtype=torch.float32),
    "layer norm": lambda: nn.LayerNorm(24),
    "plain layer norm": lambda: nn.LayerNorm(24, elementwise_affine=False),
    "group norm": lambda: nn.GroupNorm(2, 8),
    "plain group norm": lambda: nn.GroupNorm(2, 8, affine=False),
    "instance norm": lambda: nn.InstanceNorm2d(8, affine=True),
    "batch norm": lambda: nn.BatchNorm2d(8),
    "plain batch norm": lambda: nn.BatchNorm2d(8, affine=False),
    "frozen batch norm": lambda: nn.BatchNorm2d(8).eval(),
}


def made(name):
    layer = LAYERS[name]()
    layer = (
        layer
        if isinstance(layer, nn.Module)
        else type("Layer", (nn.Module,), {"forward": staticmethod(layer)})()
    )
    for parameter in layer.parameters():
        nn.init.normal_(parameter, 1, 0.3)
    return layer


def derivatives(layer, x, g, v, context, grad=torch.autograd.grad):
    x = x.clone().requires_grad_()
    with context:
        y = layer(x * 1)
    g = g.to(y.dtype).requires_grad_()
    (gradient,) = grad(y, x, g, create_graph=True)
    second = torch.autograd.grad(gradient, [x, g, *layer.parameters()], v.to(x.dtype), materialize_grads=True)
    return [y, gradient, *second]


@pytest.mark.parametrize("autocasts", [True, False], ids=["autocast", "cast"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", LAYERS)
def test_dtypes_and_accuracy(name, dtype, autocasts, device):
    layer = made(name).to(dtype).to(torch.float32 if autocasts else dtype)
    x, g, v = torch.randn(3, 16, 8, 10, 24).to(dtype)
    x = 2 * x + 1
    autocast = torch.autocast(device.type, dtype, autocasts)
    exact = derivatives(copy.deepcopy(layer).double(), x.double(), g, v, contextlib.nullcontext())
    theirs = derivatives(layer, x, g, v, autocast)
    with as_if_large(), rules_reached() as reached:
        ours = derivatives(layer, x, g, v, autocast, purepen.autograd.grad)
    assert reached
    assert [part.dtype for part in ours] == [part.dtype for part in theirs]
    for number, (found, native, truth) in enumerate(zip(ours, theirs, exact, strict=True)):
        # Within one rounding of the truth, there is nothing to choose between them.
        allowed = max((native - truth).norm(), torch.finfo(found.dtype).eps / 2 * truth.norm())
        assert (found - truth).norm() <= 1.1 * allowed, number
