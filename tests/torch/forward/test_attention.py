"""Short attention: by torch's kernels and their rule, or spelled out where the forward pass must change."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, bias, sdpa_kernel

import purepen
from purepen._torch.forward.multi_head import multi_head
from tests.torch.autograd import cuda_nodes
from tests.torch.rules.compare import EAGER, WAYS, assert_same_to_second_order, derivatives, randn

BLOCKED = torch.rand(5, 5, generator=torch.Generator(torch.get_default_device()).manual_seed(0)) < 0.3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True},
        {"scale": 0.7},
        {"attn_mask": ~BLOCKED},
        {"attn_mask": torch.ones(5, 5, dtype=torch.bool).tril(-1)},
        {"attn_mask": BLOCKED.double() * -3},
        {"attn_mask": torch.ones(5, 5).tril(-1).double().log().nan_to_num()},
        {"enable_gqa": True},
    ],
    ids=[
        "plain",
        "causal",
        "scale",
        "mask",
        "an empty row",
        "additive mask",
        "a row of the lowest float",
        "grouped heads",
    ],
)
def test_attention(options):
    def fn(x, weight):
        keys = x[:, :2] if "enable_gqa" in options else x
        return F.scaled_dot_product_attention(x @ weight, keys, keys.tanh(), **options)

    assert_same_to_second_order(fn, randn(2, 4, 5, 3), randn(3, 3), rule="Attention|SafeSoftmax")


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("masks", ["none", "attention", "for each head", "padding", "both"])
def test_multi_head_attention(masks, need_weights):
    layer = nn.MultiheadAttention(6, 2, batch_first=True).double()
    mask = BLOCKED & ~torch.eye(5, dtype=torch.bool)
    mask[:, 0] = False

    def fn(x, weight):
        options = {"need_weights": need_weights}
        if masks in ("attention", "both"):
            options["attn_mask"] = mask
        if masks == "for each head":
            options["attn_mask"] = torch.stack([mask, mask.triu()]).repeat(len(x), 1, 1)
        if masks in ("padding", "both"):
            options["key_padding_mask"] = (x[:, :, 0] > 0.5) & (torch.arange(5) > 0)
        return torch.func.functional_call(layer, {"in_proj_weight": weight}, (x, x, x), options)[0]

    assert_same_to_second_order(fn, randn(3, 5, 6), randn(18, 6), rule="Attention|Softmax")


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("averages", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"add_bias_kv": True}, {"add_zero_attn": True}, {"dropout": 0.5}, {"bias": False}],
    ids=str,
)
def test_multi_head_attention_returns_torchs_weights(options, averages, is_batched, monkeypatch):
    layer, x = nn.MultiheadAttention(6, 2, **options).double(), randn(5, 3, 6) if is_batched else randn(5, 6)

    def attended():
        torch.manual_seed(0)
        return layer(x, x, x, attn_mask=torch.ones(5, 5).triu(1).bool(), average_attn_weights=averages)

    def spelled_out(*args, **kwargs):
        monkeypatch.undo()
        return multi_head(*args, **kwargs)

    expected = attended()
    monkeypatch.setattr(F, "multi_head_attention_forward", spelled_out)
    torch.testing.assert_close(attended(), expected)


@pytest.mark.parametrize("method", ["batch", "vmap"])
@pytest.mark.parametrize(("dtype", "low"), [(torch.bfloat16, torch.finfo().min), (torch.float16, -1e9)])
def test_autocast_makes_a_low_mask_infinite_so_a_padded_row_is_zero(dtype, low, method, device):
    w, x, kept = torch.ones(16, requires_grad=True), torch.randn(2, 1, 8, 16) + 1, torch.arange(8) < 5
    mask = torch.zeros(8, 8).masked_fill(~(kept[:, None] & kept), low)

    def critic(w, x):
        return F.scaled_dot_product_attention(x * w, x, x, attn_mask=mask).float()

    # The kernel that the method runs: on some CPUs the two differ by more than a rounding.
    kernel = sdpa_kernel(SDPBackend.MATH) if method == "vmap" else contextlib.nullcontext()
    with torch.autocast(device.type, dtype):
        with kernel:
            output = critic(w, x.requires_grad_())
        expected = output, *torch.autograd.grad(output.sum(), x)
        _, found = purepen.gradient_loss(
            critic, w, x, loss=lambda *both: (both[1].square().sum(), both), method=method
        )
    assert not found[0][:, :, 5:].any()
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= torch.finfo(dtype).eps * theirs.norm()


@pytest.mark.filterwarnings("ignore:There is a performance drop.*flash_attention_backward")
@pytest.mark.parametrize("kernel", ["flash", "efficient", "neither"])
def test_a_mask_aligned_to_the_lower_right(kernel, explicit_devices, monkeypatch):
    """On a GPU its class calls a fused kernel's op directly."""
    monkeypatch.setattr(bias, "can_use_flash_attention", lambda _: kernel == "flash")
    monkeypatch.setattr(bias, "can_use_efficient_attention", lambda _: kernel == "efficient")

    def attending(mask):
        return lambda x, w: F.scaled_dot_product_attention((x @ w)[:, :, -3:], x, x.sin(), attn_mask=mask)

    with cuda_nodes.on_the_cpu():
        ours, theirs = map(attending, [bias.causal_lower_right(3, 7), torch.ones(3, 7).tril(4).bool()])
        rule = {"flash": "FlashAttentionBackward", "efficient": "^EfficientAttention"}.get(
            kernel, "Attention"
        )
        operands, ways = (randn(2, 2, 7, 8), randn(8, 8)), EAGER if kernel == "efficient" else WAYS
        assert_same_to_second_order(ours, *operands, rule=rule, ways=ways, reference=theirs)
        if kernel == "efficient":  # for which `vmap` has no rule
            with pytest.raises(purepen.UnsupportedCritic, match='method="batch"'):
                derivatives("vmap", ours, *operands)
