"""A block's replays reuse the results of its long attention."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import purepen
from bench.counts import attention_kernels
from bench.critics import Transformer
from tests.memory import peak_of
from tests.torch.critics.harness import Net, result

TOKENS = 300


def attend(net, h, **options):
    q, k, v = net.qkv(h).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, key=k, value=v, **options).transpose(1, 2).flatten(2)


def overwritten(net, h):
    q = h.unflatten(-1, (2, -1)).transpose(1, 2)
    return net.qkv(h)[..., :16] * F.scaled_dot_product_attention(q, q, q).detach().mul_(2).transpose(
        1, 2
    ).flatten(2)


BLOCKS = {
    "plain": (attend, 1),
    "causal": (functools.partial(attend, is_causal=True), 1),
    "padded": (lambda net, h: attend(net, h, attn_mask=(torch.arange(TOKENS) < 200)[None]), 1),
    "MultiheadAttention": (lambda net, h: net.multi_head(h, h, h, need_weights=False)[0], 1),
    "two in a block": (lambda net, h: attend(net, attend(net, h).sin()), 1 + 4),
    "overwritten": (overwritten, 4),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_the_kernel_runs_forward_once_and_no_result_changes(name):
    block, forward_runs = BLOCKS[name]
    found = []

    def step(wrap):
        torch.manual_seed(0)
        critic = Net(
            lambda net, x: wrap(functools.partial(block, net), net.first(x).tanh()).sin().mean(1),
            first=nn.Linear(3, 16),
            qkv=nn.Linear(16, 48),
            multi_head=nn.MultiheadAttention(16, 2, batch_first=True),
        )
        value = purepen.penalty(critic, None, torch.randn(2, TOKENS, 3), kind="r1", weight=1e3)
        found.append(result(value, critic.parameters()))

    step(lambda block, h: block(h))
    forward, _ = attention_kernels(lambda: step(functools.partial(checkpoint, use_reentrant=False)))
    assert forward == forward_runs
    torch.testing.assert_close(*found)


def test_the_peak_is_within_three_ordinary_steps():
    critic, x = Transformer(16, 128, 2, 16, checkpoints=True), torch.randn(1, 512, 16)
    ordinary = peak_of(lambda: critic(x).sum(), critic)
    assert peak_of(lambda: purepen.penalty(critic, None, x, kind="r1"), critic) < 3 * ordinary
