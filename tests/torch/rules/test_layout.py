"""Every rule keeps channels-last, through both derivatives, wherever torch's own op does."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import purepen
from tests.torch.rules.compare import as_if_large


def grid(x):
    return torch.rand(*x.shape[:1], *x.shape[2:], x.ndim - 2, dtype=x.dtype)


LAYERS = {
    **{
        name: getattr(nn, name)
        for name in ["ReLU", "LeakyReLU", "ReLU6", "PReLU", "Hardtanh", "Hardsigmoid", "Mish", "RReLU"]
    },
    **{name: getattr(nn, name) for name in ("SiLU", "GELU", "Softplus")},
    "in place": lambda: nn.Sequential(nn.SiLU(inplace=True), nn.LeakyReLU(inplace=True)),
    "more in place": lambda: nn.Sequential(nn.Mish(True), nn.Hardsigmoid(True), nn.ReLU6(True)),
    "threshold": lambda: nn.Threshold(0.1, 0),
    **{op.__name__: lambda op=op: op for op in (torch.abs, torch.angle, torch.sgn, torch.sinc)},
    **{op.__name__: lambda op=op: lambda x: op(x, x.cos()) for op in (torch.atan2, torch.logaddexp)},
    "logit": lambda: lambda x: x.logit(0.1),
    "cosine": lambda: lambda x: x * F.cosine_similarity(x, x.cos())[:, None],
    "softmax": lambda: nn.Softmax(1),
    "normalize": lambda: F.normalize,
    "pixel norm": lambda: lambda x: x / x.norm(dim=1, keepdim=True) / x.std(1, keepdim=True),
    "group norm": lambda: nn.GroupNorm(2, 8),
    "layer norm of the channels": lambda: lambda x: F.layer_norm(x.movedim(1, -1), (8,)).movedim(-1, 1),
    "grid_sample": lambda: lambda x: F.grid_sample(x, grid(x), align_corners=False),
}
OF_RANK = {
    "Conv": (8, 8, 3, 1, 1),
    "Conv strided": (8, 64, 4, 2, 1),
    "ConvTranspose": (8, 8, 3, 2),
    "BatchNorm": (8,),
    "BatchNorm frozen": (8,),
    "InstanceNorm": (8,),
    "AvgPool": (2,),
    "MaxPool": (2,),
    "LPPool": (2, 2),
    "AdaptiveAvgPool": (3,),
    "AdaptiveMaxPool": (3,),
    "ReflectionPad": (1,),
    "ReplicationPad": (1,),
}


def layouts(layer, x, *, has_rules):
    """Whether the input gradient and its two cotangents are channels-last."""
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    x = x.contiguous(memory_format=layout).requires_grad_().clone()
    y = layer(x.clone())
    g = torch.randn_like(y, memory_format=layout).requires_grad_().clone()
    with as_if_large():
        (gradient,) = (purepen if has_rules else torch).autograd.grad(y, x, g, create_graph=True)
    found, v = {"gradient": gradient}, torch.randn_like(gradient, memory_format=layout)
    with contextlib.suppress(*() if has_rules else [RuntimeError]):  # torch may have no second derivative
        if gradient.requires_grad:
            found["by g"], found["by x"] = torch.autograd.grad(gradient, [g, x], v, allow_unused=True)
    return {name: t is None or t.is_contiguous(memory_format=layout) for name, t in found.items()}


@pytest.mark.parametrize(("rank", "dtype"), [(2, torch.float32), (3, torch.float32), (2, torch.bfloat16)])
@pytest.mark.parametrize("name", [*LAYERS, *OF_RANK])
def test_channels_last(name, rank, dtype):
    layer = LAYERS[name]() if name in LAYERS else getattr(nn, f"{name.split()[0]}{rank}d")(*OF_RANK[name])
    if isinstance(layer, nn.Module):
        layer.train("frozen" not in name).to(dtype)
    x = torch.randn(4, 8, *{2: (48, 48), 3: (12, 14, 14)}[rank], dtype=dtype)
    theirs, ours = (layouts(layer, x, has_rules=has_rules) for has_rules in (False, True))
    assert [part for part, is_kept in ours.items() if theirs.get(part) and not is_kept] == []


@pytest.mark.filterwarnings("ignore:The critic uses batch norm")
@pytest.mark.parametrize("function", [purepen.penalty, purepen.critic_loss])
@pytest.mark.parametrize("between", ["AvgPool2d", "MaxPool2d", "BatchNorm2d"])
def test_every_convolution_of_a_call_is_channels_last(between, function):
    class Layouts(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "convolution" in op.__name__:
                activations = args[: 2 if "backward" in op.__name__ else 1]
                seen.extend(
                    t.is_contiguous(memory_format=torch.channels_last) for t in activations if t.shape[1] > 1
                )
            return op(*args, **(kwargs or {}))

    layer = getattr(nn, between)(*[32 if "Norm" in between else 2])
    critic = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.ReLU(), layer, nn.Conv2d(32, 32, 3), layer, nn.Conv2d(32, 1, 1)
    )
    x, seen = torch.randn(32, 3, 64, 64).contiguous(memory_format=torch.channels_last), []
    with Layouts():
        function(critic.to(memory_format=torch.channels_last), None, x, x.cos(), kind="r1")
    assert seen
    assert all(seen)
