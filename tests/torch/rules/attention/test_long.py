"""Attention by blocks equals torch's reference kernel, and takes memory linear in the length."""

import contextlib
import functools
import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import purepen
from purepen._core import attention
from purepen._torch.rules.attention.blocks import Blocks
from tests.memory import peak_of
from tests.torch.critics.checks import assert_same
from tests.torch.critics.harness import Net, result, textbook_norms
from tests.torch.rules.compare import WAYS, assert_same_to_second_order, randn

QUERIES, KEYS = 11, 9
CALLS_ONLY = WAYS[1:]
"""`purepen.autograd.grad` comes too late to replace torch's reference kernel."""


@pytest.fixture
def small_blocks():
    with (
        mock.patch.object(attention, "BLOCK", 2),
        mock.patch.object(Blocks, "second", autospec=True, side_effect=Blocks.second) as second,
    ):
        yield second


def assert_same_by_blocks(second, fn, *operands, ways=CALLS_ONLY):
    for way in ways:
        second.reset_mock()
        assert_same_to_second_order(fn, *operands, rule=None, ways=[way])
        assert second.called, way


def seen(*shape):
    """It hides every key from some queries."""
    return (torch.arange(math.prod(shape)).view(shape) * 7 % 5 > 1) & (torch.arange(shape[-2])[:, None] != 3)


OPTIONS = {
    "plain": lambda x, learnt: {},
    "causal": lambda x, learnt: {"is_causal": True},
    "scale": lambda x, learnt: {"scale": 0.7},
    "boolean mask": lambda x, learnt: {"attn_mask": seen(QUERIES, KEYS)},
    "mask for each head": lambda x, learnt: {"attn_mask": seen(4, QUERIES, KEYS)},
    "padding": lambda x, learnt: {"attn_mask": x[:, :1, None, :KEYS, 0] > 0},
    "all padding": lambda x, learnt: {"attn_mask": x[:, :1, None, :KEYS, 0] > 100},
    "additive mask": lambda x, learnt: {"attn_mask": seen(QUERIES, KEYS).double().log() + 1},
    "lowest float": lambda x, learnt: {"attn_mask": seen(QUERIES, KEYS).double().log().nan_to_num()},
    "learnt mask": lambda x, learnt: {"attn_mask": learnt},
    "learnt for each key": lambda x, learnt: {"attn_mask": learnt[:1]},
    "mask from the data": lambda x, learnt: {"attn_mask": x[..., :1] * learnt},
    "grouped heads": lambda x, learnt: {"enable_gqa": True},
}


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "blocks alone"])
@pytest.mark.parametrize("name", OPTIONS)
def test_blocks_equal_the_reference_kernel(small_blocks, name, fused):
    def fn(x, weight, learnt):
        keys = x[:, : 2 if name == "grouped heads" else 4, :KEYS]
        return F.scaled_dot_product_attention(x @ weight, keys, keys.tanh(), **OPTIONS[name](x, learnt))

    operands = randn(2, 4, QUERIES, 3), randn(3, 3), randn(QUERIES, KEYS)
    with contextlib.nullcontext() if fused else sdpa_kernel(SDPBackend.MATH):
        is_native = fused and not any(word in name for word in ("learnt", "data", "head"))
        assert_same_by_blocks(small_blocks, fn, *operands, ways=WAYS if is_native else CALLS_ONLY)


SHAPES = {
    "no heads": lambda x: (x[:, 0], x[:, 1], x[:, 2]),
    "five axes": lambda x: (x.unflatten(1, (2, 2)),) * 3,
    "shared keys": lambda x: (x, x[:, :1], x[:, 1:2]),
    "shared queries": lambda x: (x[:, :1], x, x),
    "wider values": lambda x: (x, x, torch.cat([x, x.sin()], -1)),
    "more keys, causal": lambda x: (x[:, :, :6], x, x),
}


@pytest.mark.parametrize("name", SHAPES)
def test_any_shapes(small_blocks, name):
    def fn(x, weight):
        return F.scaled_dot_product_attention(*SHAPES[name](x @ weight), is_causal="causal" in name)

    assert_same_by_blocks(small_blocks, fn, randn(2, 4, QUERIES, 3), randn(3, 3))


@pytest.mark.parametrize("name", ["plain", "causal", "learnt mask"])
def test_a_third_derivative(small_blocks, name):
    def fn(x, learnt):
        keys = x[:, :, :KEYS]
        output = F.scaled_dot_product_attention(x, keys, keys.tanh(), **OPTIONS[name](x, learnt))
        return torch.autograd.grad(output.sin().sum(), x, create_graph=True)[0]

    assert_same_by_blocks(small_blocks, fn, randn(2, 4, QUERIES, 3), randn(QUERIES, KEYS), ways=["penalty"])


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("name", ["self", "cross", "other widths", "masks", "learnt mask", "causal"])
def test_multi_head_attention(small_blocks, name, need_weights):
    widths = {"kdim": 4, "vdim": 4} if name == "other widths" else {}
    layer = nn.MultiheadAttention(6, 2, batch_first=True, **widths).double()
    future = torch.ones(QUERIES, QUERIES, dtype=torch.bool).triu(1)

    def fn(x, weight, learnt):
        keys = {"cross": x[:, :KEYS].sin(), "other widths": x[:, :KEYS, :4]}.get(name, x)
        options = {
            "masks": {
                "attn_mask": future,
                "key_padding_mask": (x[..., 0] > 0.5) & (torch.arange(QUERIES) > 0),
            },
            "learnt mask": {"attn_mask": learnt},
            "causal": {"attn_mask": future, "is_causal": True},
        }.get(name, {})
        output, weights = layer(
            x @ weight if name == "cross" else x, keys, keys, need_weights=need_weights, **options
        )
        return output if weights is None else output + weights[..., :6]

    assert_same_by_blocks(small_blocks, fn, randn(2, QUERIES, 6), randn(6, 6), randn(QUERIES, QUERIES))


def attending(**options):
    def run(net, x):
        q, k, v = net.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return net.head(F.scaled_dot_product_attention(q, k, v, **options).tanh()).mean((1, 2, 3))

    torch.manual_seed(0)
    return Net(run, qkv=nn.Linear(4, 48), head=nn.Linear(8, 1))


def by_hand(critic, x):
    with sdpa_kernel(SDPBackend.MATH):
        return result(textbook_norms(critic, x).square().mean(), critic.parameters())


@pytest.mark.parametrize("is_causal", [False, True])
def test_dropout_is_the_same_in_every_derivative(small_blocks, is_causal):
    critic, x = attending(dropout_p=0.3, is_causal=is_causal).double(), randn(2, QUERIES, 4)

    def penalty(weight):
        return purepen.penalty(critic, {"qkv.weight": weight}, x, kind="r1", key=1)

    assert torch.autograd.gradcheck(penalty, critic.qkv.weight.detach().requires_grad_(), fast_mode=True)
    assert small_blocks.called


def test_on_a_cpu_dropout_draws_what_torch_would():
    with torch.device("cpu"):
        x = randn(2, 300, 4)
        critic, twin = (attending(dropout_p=0.3).double() for _ in range(2))
        torch.manual_seed(1)
        found, after = result(purepen.penalty(critic, None, x, kind="r1"), critic.parameters()), torch.rand(1)
        torch.manual_seed(1)
        assert_same([*found, after], [*by_hand(twin, x), torch.rand(1)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"attn_mask": seen(600, 600)}], ids=["fused", "blocks alone"])
def test_half_precision_stays_near_float32(dtype, options, device):
    critic, x = attending(**options), torch.randn(2, 600, 4)
    expected = by_hand(attending(**options), x)
    with torch.autocast(device.type, dtype):
        value = purepen.penalty(critic, None, x, kind="r1")
    ours, theirs = (
        torch.cat([g.flatten() for g in side[1:]]) for side in (result(value, critic.parameters()), expected)
    )
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_the_devices_own_kernel_takes_the_first_order_passes():
    critic, x = attending(), torch.randn(1, 300, 4)
    with (
        mock.patch.object(Blocks, "output", side_effect=AssertionError),
        mock.patch.object(Blocks, "first", side_effect=AssertionError),
    ):
        found = result(purepen.penalty(critic, None, x, kind="r1"), critic.parameters())
    torch.testing.assert_close(found, by_hand(attending(), x), rtol=1e-3, atol=1e-8)


CALLS = {
    "plain": (purepen.penalty, {}),
    "causal": (purepen.penalty, {"is_causal": True}),
    "dropout": (purepen.penalty, {"dropout_p": 0.1}),
    "vmap": (functools.partial(purepen.penalty, method="vmap"), {}),
    "compiled": (functools.partial(purepen.penalty, compile=True), {}),
    "compiled, with dropout": (functools.partial(purepen.penalty, compile=True), {"dropout_p": 0.1}),
    "a step with dropout": (lambda *a, **k: purepen.critic_loss(*a, a[2], **k)[0], {"dropout_p": 0.1}),
}


@pytest.mark.parametrize("name", CALLS)
def test_memory_is_linear_in_the_length(name, graphs):
    call, options = CALLS[name]
    critic = attending(**options)
    short, long = (
        peak_of(functools.partial(call, critic, None, torch.randn(1, tokens, 4), kind="r1"), critic)
        for tokens in (512, 2048)
    )
    assert long < 4.5 * short
