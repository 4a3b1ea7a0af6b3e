"""Every entry of the table of rules is reached, on the real type of its node."""

import contextlib
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import purepen
from purepen._torch.compat.private import NODE_TYPES
from purepen._torch.rules.table import RULES
from tests.torch.autograd import cuda_nodes
from tests.torch.autograd import test_cuda_nodes as on_cuda
from tests.torch.autograd.test_orders import NORMS, OTHERS, check_orders
from tests.torch.rules.compare import as_if_large, randn, rules_reached
from tests.torch.rules.rewrites import test_cuda_nodes as rewritten_on_cuda
from tests.torch.rules.rewrites.cases import CASES, KERNELS
from tests.torch.rules.rewrites.harness import on_nodes
from tests.torch.rules.test_piecewise import SPELLINGS, WINDOWS

aten, grad = torch.ops.aten, purepen.autograd.grad

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")


def overrideable(q, k, v, bias=None, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    return cuda_nodes.cudnn(q, k, v, bias, True, dropout_p, is_causal, scale=scale)


def overrideable_backward(g, q, k, v, bias, wanted, *others, scale=None):
    return *cuda_nodes.pulled(g, q, k, v, bias, 0 if others[-3] else None, scale)[:3], None


def miopen_rnn(x, weights, stride, hx, cx, mode, size, *rest):
    return rewritten_on_cuda.cudnn_rnn(x, weights, stride, None, hx, cx, mode, size, 0, *rest)


def miopen_rnn_backward(*args):
    return rewritten_on_cuda.cudnn_rnn_backward(*args[:12], 0, *args[12:])


def packed(q, k, v, *_, **__):
    return q.clone(), q.new_zeros(()), cuda_nodes.seed(), cuda_nodes.seed(), None


OTHER_DEVICES = {
    "miopen_batch_norm": lambda *args: cuda_nodes.batch_norm(*args)[:3],
    "miopen_batch_norm_backward": lambda *args: cuda_nodes.batch_norm_backward(*args, None),
    "miopen_rnn": miopen_rnn,
    "miopen_rnn_backward": miopen_rnn_backward,
    "_scaled_dot_product_fused_attention_overrideable": overrideable,
    "_scaled_dot_product_fused_attention_overrideable_backward": overrideable_backward,
    "_flash_attention_forward": packed,
    "_flash_attention_backward": lambda g, *_, **__: (g, g, g),
    "_cudnn_attention_forward": lambda q, k, v, *_, **__: cuda_nodes.cudnn(q, k, v, None, True),
    "_cudnn_attention_backward": lambda g, *_, **__: (g, g, g),
    **rewritten_on_cuda.STAND_INS,
    **dict.fromkeys(
        ("_cudnn_ctc_loss.Tensor", "miopen_ctc_loss", "miopen_ctc_loss.Tensor"),
        rewritten_on_cuda.STAND_INS["_cudnn_ctc_loss"],
    ),
}


@pytest.fixture(autouse=True)
def _kernels(explicit_devices):
    with cuda_nodes.on_the_cpu(), torch.library._scoped_library("aten", "IMPL") as library, as_if_large():
        for name, kernel in OTHER_DEVICES.items():
            if hasattr(aten, name.partition(".")[0]):
                library.impl(name, kernel, "CPU")
        yield


def statistics(x):
    return x.new_zeros(4), x.new_ones(4)


def through_miopen(x, w, b):
    weights, state = [w.outer(b), b.outer(w)], x.new_zeros(1, 4, 4)
    return torch.miopen_rnn(x, weights, 2, state, None, 1, 4, 1, False, 0.0, True, False, [], None)[0]


# The nodes that no other test meets. Each function takes data of shape (3, 4, 4), a weight and a bias.
RARE = {
    "MiopenBatchNorm": lambda x, w, b: torch.miopen_batch_norm(x, w, b, None, None, True, 0.1, 0.01)[0],
    "NativeBatchNormLegit": lambda x, w, b: aten._native_batch_norm_legit(
        x, w, b, *statistics(x), True, 0.1, 0.01
    )[0],
    "NativeBatchNormLegitNoTraining": lambda x, w, b: aten._native_batch_norm_legit_no_training(
        x, w, b, *statistics(x), 0.1, 0.01
    )[0],
    "BatchNormWithUpdate": lambda x, w, b: aten._batch_norm_with_update(x, w, b, *statistics(x), 0.1, 0.01)[
        0
    ],
    "BatchNormNoUpdate": lambda x, w, b: aten._batch_norm_no_update(x, w, b, *statistics(x), 0.1, 0.01)[0],
    "MiopenRnn": through_miopen,
    "ScaledDotProductFusedAttentionOverrideable": lambda x, w, b: (
        aten._scaled_dot_product_fused_attention_overrideable(
            (x * w)[None], x[None], (x + b)[None], None, 0.0, True
        )[0]
    ),
}
REFUSED = {
    "FlashAttention": lambda x: aten._flash_attention_forward(x, x, x, None, None, 2, 2, 0.0, False, False)[
        0
    ],
    "CudnnAttention": lambda x: aten._cudnn_attention_forward(x, x, x, None, None, None, 2, 2, True)[0],
}


@pytest.mark.parametrize("functions", [[grad], [grad, grad]], ids=["second", "third"])
@pytest.mark.parametrize("name", RARE)
def test_a_rare_node(name, functions):
    with rules_reached() as reached:
        check_orders(RARE[name], functions, by_all=False)
    assert f"{name}Backward0" in reached


@pytest.mark.parametrize("name", ["MiopenBatchNorm", "BatchNormWithUpdate"])
def test_a_rare_batch_norm_whose_first_derivative_is_torchs(name):
    check_orders(RARE[name], [torch.autograd.grad, grad], by_all=True)


@pytest.mark.parametrize("name", REFUSED)
def test_a_kernel_for_packed_sequences_is_refused(name):
    if f"{name}Backward0" not in NODE_TYPES:
        pytest.skip("this torch has no such node")
    with pytest.raises(purepen.UnsupportedCritic, match="packed sequences"):
        on_nodes(REFUSED[name], [randn(1, 2, 2, 4)])


def calls():
    """Each function with its inputs."""
    for case in (*CASES.values(), *KERNELS.values(), rewritten_on_cuda.stack(nn.GRU(2, 3))):
        yield case.fn, case.inputs()
    for fn in (*NORMS.values(), *OTHERS.values(), *on_cuda.NORMS.values(), *RARE.values()):
        if "rms" not in str(fn.__code__.co_names):
            yield lambda x, fn=fn: fn(x, randn(4), randn(4)), [randn(3, 4, 4)]
    for kernel in (on_cuda.flash, on_cuda.efficient, on_cuda.cudnn, on_cuda.lower_right):
        yield lambda x, kernel=kernel: kernel(x, x, x, None, False, None), [randn(1, 2, 3, 4)]
    for fn in (
        *SPELLINGS.values(),
        lambda x: F.prelu(x, randn(1)),
        lambda x: aten._safe_softmax(x, 1),
    ):
        yield lambda x, fn=fn: fn(x * 1), [randn(3, 4, 5)]
    for fn, axes in itertools.product(WINDOWS.values(), (1, 2, 3)):
        yield lambda x, fn=fn, axes=axes: fn(x, axes), [randn(2, 3, *(7, 5, 4)[:axes])]
    yield lambda x: torch.cudnn_grid_sampler(x, randn(1, 2, 3, 2)), [randn(1, 2, 3, 2)]
    yield F.hardsigmoid, [randn(3)]
    for axis in ([], [0]):
        op = (
            torch._fake_quantize_learnable_per_channel_affine
            if axis
            else torch._fake_quantize_learnable_per_tensor_affine
        )
        yield (
            lambda *xs, op=op, axis=axis: op(*xs, *axis, -3, 4),
            [torch.randn(1, 3), torch.ones(1), torch.zeros(1)],
        )
    for name, fn in REFUSED.items():
        if f"{name}Backward0" in NODE_TYPES:
            yield fn, [randn(1, 2, 2, 4)]
    for library, spell in itertools.product(("_cudnn", "miopen"), (list, torch.tensor)):
        if op := getattr(torch, f"{library}_ctc_loss", None):
            settings = torch.tensor([1]).int(), spell([3]), spell([1]), 0, True, False
            yield lambda x, op=op, settings=settings: op(x, *settings)[0], [randn(3, 1, 2)]


def test_every_rule_has_a_case():
    with rules_reached() as reached:
        for fn, inputs in calls():
            with contextlib.suppress(purepen.UnsupportedCritic):
                on_nodes(fn, inputs)
        for fn in (
            NORMS["layer"],
            NORMS["batch"],
            on_cuda.NORMS["batch"],
            RARE["MiopenBatchNorm"],
            RARE["BatchNormWithUpdate"],
        ):
            on_nodes(
                lambda *xs, fn=fn: on_nodes(fn, xs, torch.autograd.grad), [randn(3, 4, 4), randn(4), randn(4)]
            )
    assert (RULES.keys() & NODE_TYPES.keys()) - reached == set()
