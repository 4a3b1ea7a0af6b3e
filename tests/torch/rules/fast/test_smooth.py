import pytest
import torch
from torch import nn
from torch.nn import functional as F

import purepen
from tests.torch.rules.fast.compare import assert_same_to_second_order, randn

ACTIVATIONS = {
    "silu": F.silu,
    "silu in place": lambda x: (F.silu(x, inplace=True), x)[1],
    "gelu": F.gelu,
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "softplus": lambda x: F.softplus(x).mul_(x),
    "sharp softplus": lambda x: F.softplus(x, 3, threshold=5),
    "F.softmax": lambda x: F.softmax(x, dim=1),
    "torch.softmax": lambda x: torch.softmax(x, -1),
    "x.softmax": lambda x: x.transpose(1, 2).softmax(dim=1),
}
NORMS = {
    "group": (lambda x, w, b: F.group_norm(x, 2, w, b), (6,)),
    "one group": (lambda x, w, b: F.group_norm(x, 1, w, b, 0.1), (6,)),
    "group, no bias": (lambda x, w, b: F.group_norm(x, 3, w), (6,)),
    "group, channels last": (lambda x, w, b: F.group_norm(x.movedim(-1, 1), 2, w, b), (4,)),
    "group, weight from the input": (lambda x, w, b: F.group_norm(x, 2, w * x.mean(), b * x.std()), (6,)),
    "instance": (lambda x, w, b: F.instance_norm(x, weight=w, bias=b), (6,)),
    "instance, plain": (lambda x, w, b: F.instance_norm(x).relu_(), (6,)),
    "layer": (lambda x, w, b: F.layer_norm(x, (4,), w, b), (4,)),
    "layer, two axes": (lambda x, w, b: F.layer_norm(x.transpose(1, 2), [6, 4], w), (6, 4)),
    "layer, plain": (lambda x, w, b: F.layer_norm(x, (5, 4)).mul_(2), (4,)),
    "layer, weight from the input": (lambda x, w, b: F.layer_norm(x, (4,), w * x.mean(), b * x.std()), (4,)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    assert_same_to_second_order(ACTIVATIONS[name], 3 * randn(3, 4, 5))


@pytest.mark.parametrize("name", NORMS)
def test_norm(name):
    fn, shape = NORMS[name]
    assert_same_to_second_order(fn, randn(3, 6, 5, 4) + 2, randn(*shape), randn(*shape))


BATCH_NORMS = {
    "affine": lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
    "plain": lambda x, w, b: F.batch_norm(x, None, None, training=True, eps=0.1).relu_(),
    "rows": lambda x, w, b: F.batch_norm(x[:, :, 0, 0], None, None, w, None, True),
    "channels last": lambda x, w, b: F.batch_norm(
        x.contiguous(memory_format=torch.channels_last), None, None, w, b, True
    ),
    "transposed": lambda x, w, b: F.batch_norm(x.mT, None, None, w, b, True).mT,
    "weight from the input": lambda x, w, b: F.batch_norm(x, None, None, w * x.mean(), b * x.std(), True),
    "frozen": lambda x, w, b: F.batch_norm(x, w.detach().cos(), b.detach().exp(), w, b).relu_(),
    "frozen and plain": lambda x, w, b: F.batch_norm(x, w.detach().cos(), b.detach().exp()),
    "statistics": lambda x, w, b: (
        F.batch_norm(x, mean := x.new_zeros(6), var := x.new_ones(6), w, b, True)
        * (mean + var)[:, None, None]
    ),
}


@pytest.mark.parametrize("name", BATCH_NORMS)
def test_batch_norm(name):
    assert_same_to_second_order(
        BATCH_NORMS[name], randn(3, 6, 5, 4) + 2, randn(6), randn(6), methods=["batch"]
    )


def test_batch_norm_under_vmap():
    def fn(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True)

    assert_same_to_second_order(fn, randn(3, 6, 5), randn(6), randn(6), methods=["vmap"])


@pytest.mark.parametrize("name", ["silu", "gelu", "softplus", "F.softmax"])
def test_third_derivative_for_a_critic_that_differentiates_inside(name):
    def fn(x):
        return torch.autograd.grad(ACTIVATIONS[name](x).sin().sum(), x, create_graph=True)[0]

    assert_same_to_second_order(fn, randn(3, 4, 5), methods=["batch"])


@pytest.mark.filterwarnings("ignore:The critic uses batch norm")
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.group_norm(x, 2),
        lambda x: F.layer_norm(x, (4, 5)),
        lambda x: F.batch_norm(x, None, None, training=True),
    ],
)
def test_third_derivative_of_a_norm_matches_finite_differences(norm):
    """torch's own is no reference: it treats the saved statistics as constants."""

    def critic(weight, x):
        with torch.enable_grad():
            inner = x * weight
            return torch.autograd.grad(norm(inner).sin().sum(), inner, create_graph=True)[0].cos().sum((1, 2))

    x, weight = randn(3, 4, 5), randn(5).requires_grad_()
    assert torch.autograd.gradcheck(lambda weight: purepen.penalty(critic, weight, x, kind="r1"), weight)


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
        {"enable_gqa": True},
    ],
    ids=["plain", "causal", "scale", "mask", "an empty row", "additive mask", "grouped heads"],
)
def test_attention(options):
    def fn(x, weight):
        keys = x[:, :2] if "enable_gqa" in options else x
        return F.scaled_dot_product_attention(x @ weight, keys, keys.tanh(), **options)

    assert_same_to_second_order(fn, randn(2, 4, 5, 3), randn(3, 3))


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

    assert_same_to_second_order(fn, randn(3, 5, 6), randn(18, 6))
