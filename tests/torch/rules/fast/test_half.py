"""The closed forms in half precision: they have torch's dtypes, and are no less accurate."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F

from purepen._torch.compat import private
from purepen._torch.rules.fast import common, norms, smooth
from tests.torch.rules.fast.compare import under_rules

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


def derivatives(layer, x, g, v, *contexts):
    x = x.clone().requires_grad_()
    with contextlib.ExitStack() as stack:
        entered = list(map(stack.enter_context, contexts))
        y = layer(x * 1)
    g = g.to(y.dtype).requires_grad_()
    (gradient,) = torch.autograd.grad(y, x, g, create_graph=True)
    second = torch.autograd.grad(gradient, [x, g, *layer.parameters()], v.to(x.dtype), materialize_grads=True)
    return [y, gradient, *second], entered


@pytest.mark.parametrize("autocasts", [True, False], ids=["autocast", "cast"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", LAYERS)
def test_dtypes_and_accuracy(name, dtype, autocasts, device):
    layer = made(name).to(dtype).to(torch.float32 if autocasts else dtype)
    x, g, v = torch.randn(3, 16, 8, 10, 24).to(dtype)
    x = 2 * x + 1
    exact, _ = derivatives(copy.deepcopy(layer).double(), x.double(), g, v)
    theirs, _ = derivatives(layer, x, g, v, torch.autocast(device.type, dtype, autocasts))
    ours, (_, accepted) = derivatives(
        layer, x, g, v, torch.autocast(device.type, dtype, autocasts), under_rules()
    )
    assert accepted
    assert [part.dtype for part in ours] == [part.dtype for part in theirs]
    for number, (found, native, truth) in enumerate(zip(ours, theirs, exact, strict=True)):
        # Within one rounding of the truth, there is nothing to choose between them.
        allowed = max((native - truth).norm(), torch.finfo(found.dtype).eps / 2 * truth.norm())
        assert (found - truth).norm() <= 1.1 * allowed, number


@pytest.mark.parametrize("name", [name for name in LAYERS if "batch" not in name])
def test_cudas_autocast_is_followed(name, monkeypatch):
    """It runs some of these in float32, where a CPU's does not. Fake tensors show that without a GPU."""
    monkeypatch.setattr(private, "unobserved", contextlib.nullcontext)
    monkeypatch.setattr(common, "_is_widened", common._is_widened.__wrapped__)
    for module in (norms, smooth):
        monkeypatch.setattr(module, "fusable", lambda x: True)  # a graph would need the device itself
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad(), autocast_for_cuda():
        layer, x = made(name), torch.empty(4, 8, 10, 24, dtype=torch.float16)
        with under_rules() as accepted:
            found = layer(x)
        assert accepted
        assert found.dtype == layer(x).dtype
        assert "group" not in name or found.dtype == torch.float32


@contextlib.contextmanager
def autocast_for_cuda():
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
