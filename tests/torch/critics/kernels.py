"""Critics whose kernels have no second derivative in torch."""

import functools

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.float64 import hardsigmoid
from tests.torch.critics.harness import Case, Feature, around, op_case

TOKENS = (3, 5, 4)
PADDING = torch.arange(5) >= torch.tensor([[5], [2], [4]])
BIAS = torch.linspace(-1, 1, 25, dtype=torch.float64).reshape(5, 5)


def written_out_attention(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
    logits = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(logits.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        logits = logits.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        logits = logits + attn_mask
    return logits.softmax(-1) @ v


def attention(name, args=(), **options):
    def op(attend, hidden, *padding):
        q = hidden.unflatten(2, (2, 2)).transpose(1, 2)
        k = q[:, :1] if options.get("enable_gqa") else q
        masks = {"attn_mask": ~padding[0][:, None, None]} if padding else {}
        return attend(q, k.sin(), k.cos(), **options, **masks).transpose(1, 2).flatten(2)

    fused, plain = (functools.partial(op, f) for f in (F.scaled_dot_product_attention, written_out_attention))
    return op_case(name, fused, plain, shape=TOKENS, args=args)


def with_math_kernel(name, op, layer, **options):
    def plain(*args, layer):
        with sdpa_kernel(SDPBackend.MATH):
            return op(*args, layer=layer)

    return Case(
        name, lambda: around(op, layer=layer()), lambda: around(plain, layer=layer()), TOKENS, **options
    )


def multihead(hidden, padding, layer):
    return layer(hidden, hidden, hidden, key_padding_mask=padding, need_weights=False)[0]


def encode(hidden, padding, layer):
    return layer(hidden, src_key_padding_mask=padding).masked_fill(padding[..., None], 0)


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2).eval()


def written_out_hardsigmoid(hidden):
    return hardsigmoid(5 * hidden)


def differences(a, b, p):
    return ((a[..., :, None, :] - b[..., None, :, :]).abs() ** p).sum(-1) ** (1 / p)


def cdist(p):
    return op_case(
        f"p={p}",
        lambda hidden: torch.cdist(hidden[:, :2], hidden[:, 2:], p),
        lambda hidden: differences(hidden[:, :2], hidden[:, 2:], p),
        width=3,
        shape=TOKENS,
    )


def pdist(hidden):
    return torch.stack([F.pdist(sample) for sample in hidden])


def written_out_pdist(hidden):
    left, right = torch.triu_indices(5, 5, 1)
    return (hidden[:, left] - hidden[:, right]).norm(dim=-1)


def grid_sample(hidden):
    """Sample a 5x4 image at points that depend on it."""
    return F.grid_sample(hidden[:, None], hidden.unflatten(2, (2, 2)), align_corners=True).flatten(1)


def tents(hidden):
    u, v = (hidden.reshape(-1, 10, 2, 1).unbind(2)[axis] for axis in (0, 1))
    across = (1 - ((u + 1) * 3 / 2 - torch.arange(4)).abs()).clamp(min=0)
    down = (1 - ((v + 1) * 4 / 2 - torch.arange(5)).abs()).clamp(min=0)
    return torch.einsum("bhw,bph,bpw->bp", hidden, down, across)


def bags(hidden):
    table, picks = hidden.flatten(0, 1), torch.arange(hidden.shape[0] * 5).reshape(-1, 5)
    return F.embedding_bag(picks[:, 1:], table, mode="mean")


def margins(hidden):
    first = torch.zeros(len(hidden), dtype=torch.long)
    return F.multi_margin_loss(hidden, first, p=2, reduction="none")[:, None]


def written_out_margins(hidden):
    return ((1 - hidden[:, :1] + hidden[:, 1:]).clamp(min=0) ** 2).sum(1, keepdim=True) / 4


FEATURES = [
    Feature(
        "Fused attention: masks, causal, grouped heads",
        "raises raises yes yes yes",
        [
            attention("plain"),
            attention("causal", is_causal=True, scale=0.3),
            attention("additive mask", attn_mask=BIAS),
            attention("padding mask", args=(PADDING,)),
            attention("grouped heads", enable_gqa=True),
        ],
    ),
    Feature(
        "`MultiheadAttention`, `TransformerEncoder` in eval mode",
        "raises raises yes yes yes",
        [
            with_math_kernel(
                "multihead", multihead, lambda: nn.MultiheadAttention(4, 2, batch_first=True), args=(PADDING,)
            ),
            with_math_kernel("encoder", encode, encoder, args=(PADDING,)),
        ],
    ),
    Feature(
        "Hardsigmoid",
        "raises raises yes yes yes",
        [
            op_case("function", lambda hidden: F.hardsigmoid(5 * hidden), written_out_hardsigmoid),
            op_case("in place", lambda hidden: nn.Hardsigmoid(True)(5 * hidden), written_out_hardsigmoid),
        ],
    ),
    Feature(
        "`cdist`, `pdist`",
        "raises raises yes yes yes",
        [cdist(1), cdist(2), cdist(3), op_case("pdist", pdist, written_out_pdist, 10, shape=TOKENS)],
    ),
    Feature(
        "`grid_sample`",
        "yes yes yes yes yes",
        [op_case("bilinear", grid_sample, tents, 10, shape=TOKENS)],
    ),
    Feature(
        "`embedding_bag`, `multi_margin_loss`",
        "raises raises yes yes yes",
        [
            op_case("embedding_bag", bags, lambda hidden: hidden[:, 1:].mean(1), shape=TOKENS),
            op_case("multi_margin_loss", margins, written_out_margins, 1),
        ],
    ),
]
