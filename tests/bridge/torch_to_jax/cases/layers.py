"""Norm layers, attention and sequences."""

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.bridge.torch_to_jax.cases.common import aten, case, rows


@case((3, 4, 2, 2), (4,), (4,))
def channel_norms(x, weight, bias):
    def running():
        return torch.full_like(bias, 0.3), torch.full_like(bias, 1.5)

    batch = F.batch_norm(x, *running(), weight, bias, True), F.batch_norm(x, *running(), weight, None, False)
    batch += (aten._native_batch_norm_legit(x, weight, bias, *running(), True, 0.1, 1e-3)[0],)
    return rows(*batch, F.instance_norm(x, weight=weight, bias=bias), F.group_norm(x, 2, weight, bias))


@case((3, 4, 2), (4, 2), (4, 2))
def feature_norms(x, weight, bias):
    layer = F.layer_norm(x, (4, 2), weight, bias), F.layer_norm(x, (2,))
    return rows(*layer, F.rms_norm(x, (4, 2), weight), F.local_response_norm(x, 2))


@case((3, 4), (3, 1), reference=lambda v, g: v * g / v.norm(dim=1, keepdim=True))
def weight_norm(v, g):
    return torch._weight_norm(v, g, 0)


def _attend(q, k, v, bias):
    hidden_row = torch.tensor([[True, False, True, True], [False] * 4, [True] * 4])
    options = {"is_causal": True}, {"attn_mask": hidden_row}, {"attn_mask": bias.detach(), "scale": 0.3}
    grouped = [F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **each) for each in options]
    # torch 2.8 has no fused kernel for grouped heads.
    return rows(*grouped, F.scaled_dot_product_attention(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)))


def _attend_by_math(*inputs):
    with sdpa_kernel(SDPBackend.MATH):
        return _attend(*inputs)


@case((1, 4, 3, 2), (1, 2, 4, 2), (1, 2, 4, 2), (3, 4), reference=_attend_by_math)
def fused_attention(q, k, v, bias):
    return _attend(q, k, v, bias)


@case((1, 2, 3, 2), (3, 3))
def math_attention(x, bias):
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), bias, dropout_p=0.3)


@case((3, 4, 2))
def packing(x):
    packed = pack_padded_sequence(x, [2, 4, 1], batch_first=True, enforce_sorted=False)
    return packed.data, pad_packed_sequence(packed)[0], pack_padded_sequence(x, [3, 2, 2, 1]).data
