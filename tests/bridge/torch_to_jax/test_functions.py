"""A custom autograd Function is traced through its forward, or refused."""

import ctypes

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from purepen._core.errors import UnsupportedCritic
from tests.bridge.torch_to_jax.compare import assert_matches_torch, normal, recorded


def function(forward):
    """A Function whose backward must never run."""

    class Opaque(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return forward(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def backward(ctx, grad):
            raise AssertionError("torch took a derivative")

    return Opaque.apply


def with_out(x):
    y = torch.empty(2, 3, dtype=x.dtype)
    torch.mul(x, x, out=y[0])
    torch.sin(x.data, out=y[1])
    return torch.add(y, 1.5, out=torch.empty(0, dtype=x.dtype))


def through_a_chunk(x):
    h = x * 2
    h.chunk(3)[0].sigmoid_()
    return h


@pytest.mark.parametrize(
    ("forward", "plain"),
    [
        (lambda x: x, lambda x: x),
        (with_out, lambda x: torch.stack([x * x, x.sin()]) + 1.5),
        (lambda x: function(torch.sin)(y := x.exp()) * y, lambda x: x.exp().sin() * x.exp()),
        (lambda x: (x > 0).double(), lambda x: (x > 0).double()),
        (lambda x: x.clone().xlogy_(x.exp()), lambda x: x * x),
        (through_a_chunk, lambda x: torch.cat([(2 * x[:1]).sigmoid(), 2 * x[1:]])),
    ],
    ids=["identity", "out", "nested", "step", "decomposed", "chunk"],
)
def test_the_forward_is_what_is_differentiated(forward, plain):
    assert_matches_torch(lambda x: function(forward)(x) * x, normal(3), reference=lambda x: plain(x) * x)


def test_a_function_under_vmap():
    assert_matches_torch(torch.vmap(function(torch.sin)), normal(2, 3), reference=torch.sin)


def test_a_function_under_no_grad_is_a_constant_to_the_next():
    def fn(x):
        with torch.no_grad():
            y = function(torch.exp)(x)
        return function(lambda x: x * y)(x)

    assert_matches_torch(fn, normal(3), reference=lambda x: x * x.detach().exp())


def native_kernel(x):
    y = torch.empty_like(on_host := x.cpu())
    ctypes.memmove(y.untyped_storage().data_ptr(), on_host.untyped_storage().data_ptr(), x.nbytes)
    return y.to(x.device)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: torch.as_tensor(np.sin(x.detach().cpu().numpy())),
        lambda x: x * torch.tensor(x.exp().tolist()),
        lambda x: x / x.max().item(),
        native_kernel,
        lambda x: native_kernel(x) + x,
        lambda x: torch.frombuffer(bytearray(x.untyped_storage().tolist()), dtype=x.dtype),
    ],
    ids=["numpy", "list", "item", "native", "native-then-torch", "buffer"],
)
def test_a_value_that_leaves_torch_is_refused(forward):
    with pytest.raises(UnsupportedCritic, match=r"autograd\.Function .* torch .*test_functions\.py, line"):
        recorded(lambda x: function(forward)(x) + x, normal(3))


def test_a_detached_value_may_leave_torch():
    assert_matches_torch(
        lambda x: x * torch.as_tensor(np.sin(x.detach().cpu().numpy())) * x[0].item(), normal(3)
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_its_body(reentrant):
    weight = normal(3)

    def body(x, sine):
        with torch.no_grad():
            scale = weight.norm() * x
        return sine(x * weight) * scale + x.detach()

    assert_matches_torch(
        lambda x: checkpoint(body, x, function(torch.sin), use_reentrant=reentrant).tanh(),
        normal(3),
        parameters=[weight],
        reference=lambda x: body(x, torch.sin).tanh(),
    )
    assert torch.is_grad_enabled()
