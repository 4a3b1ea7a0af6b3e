"""The rules for the nodes that only CUDA makes, on the real types of node."""

import pytest
import torch

import purepen
from purepen._core import attention
from purepen.autograd import grad
from tests.torch.autograd import cuda_nodes
from tests.torch.autograd.cuda_nodes import attend
from tests.torch.autograd.test_orders import check_orders
from tests.torch.by_hand import data
from tests.torch.critics.checks import assert_same

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _kernels(explicit_devices, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 2)
    with cuda_nodes.on_the_cpu():
        yield


def flash(q, k, v, bias, causal, scale, dropout=0.0):
    return aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal, scale=scale)[0]


def efficient(q, k, v, bias, causal, scale, dropout=0.0):
    bias = None if bias is None else bias.expand(*q.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, dropout, causal, scale=scale)[0]


def cudnn(q, k, v, bias, causal, scale, dropout=0.0):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, dropout, causal, scale=scale)[0]


def lower_right(q, k, v, bias, causal, scale, dropout=0.0):
    """As `causal_lower_right` calls the efficient kernel."""
    operands = *(t.transpose(1, 2) for t in (q, k, v)), None, None, None, None, None
    found = aten._efficient_attention_forward(*operands, dropout, 2 * causal, True, scale=scale)
    return found[0].transpose(1, 2)


def padding(keys, low):
    """The second sample is all padding."""
    return torch.tensor([[0.0] * (keys - 2) + [low] * 2, [low] * keys]).double()[:, None, None]


FORMS = [
    *((kernel, form) for kernel in (flash, efficient, cudnn, lower_right) for form in ("plain", "causal")),
    *((kernel, "grouped heads") for kernel in (flash, cudnn)),
    *((kernel, "padding") for kernel in (efficient, cudnn)),
    (efficient, "learnt mask"),
    (efficient, "mask from the data"),
]


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7), (7, 4)])
@pytest.mark.parametrize(("kernel", "form"), FORMS)
def test_attention(kernel, form, queries, keys):
    x, weight, learnt = (t.requires_grad_() for t in (data(2, 4, 7, 3), data(3, 3), data(queries, keys)))
    causal, scale = form == "causal", 0.7 if form == "causal" else None

    def derivatives(is_fused, grad):
        k = x[:, : 2 if form == "grouped heads" else 4, :keys] @ weight
        bias = {
            "padding": padding(keys, -65504.0 if kernel is cudnn else -torch.inf),
            "learnt mask": learnt,
            "mask from the data": learnt * x[:, :, :1, :1],
        }.get(form)
        operands = x[:, :, :queries].sin(), k, k.tanh(), bias
        reach = (keys - queries if kernel in (flash, lower_right) else 0) if causal else None
        output = kernel(*operands, causal, scale) if is_fused else attend(*operands, reach, scale)
        (gradient,) = grad(output.sin().sum(), x, create_graph=True)
        return gradient, torch.autograd.grad(gradient.sin().sum(), [x, weight, learnt], allow_unused=True)

    assert_same(derivatives(True, grad), derivatives(False, torch.autograd.grad))


@pytest.mark.parametrize("kernel", [flash, efficient, cudnn, lower_right])
def test_a_kernels_dropout_is_refused_with_the_way_out(kernel):
    x = data(1, 2, 3, 4).requires_grad_()
    with pytest.raises(purepen.UnsupportedCritic, match=r"dropout.*sdpa_kernel"):
        grad(kernel(x, x, x, None, False, None, 0.1).sum(), x, create_graph=True)


@pytest.mark.parametrize("head", [lambda y: y.transpose(1, 2).flatten(2).sin(), torch.sin, lambda y: y])
def test_cudnn_gets_every_cotangent_in_the_layout_of_an_ordinary_step(head):
    x, weights = data(2, 2, 5, 3).requires_grad_(), data(5, 3, 2, 2).permute(2, 3, 0, 1)

    def derivatives(attend, grad):
        head(attend(x * 1, x.sin(), x.cos())).sum().backward()  # an ordinary step has made the plan
        output = attend(x * 1, x.sin(), x.cos())
        (gradient,) = grad(head(output).sum(), x, create_graph=True)
        return torch.autograd.grad([gradient.sin().sum(), output], x, [None, weights])

    fused = derivatives(lambda *operands: cudnn(*operands, None, False, None), grad)
    assert_same(fused, derivatives(attend, torch.autograd.grad))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kernel", [efficient, cudnn])
def test_under_a_mask_that_may_hide_a_row_no_pass_trusts_the_kernels_gradient(kernel, causal, monkeypatch):
    x, mask, right = data(2, 2, 5, 3).requires_grad_(), data(1, 1, 1 if causal else 5, 5), cuda_nodes.pulled
    monkeypatch.setattr(cuda_nodes, "pulled", lambda g, *rest: right(2 * g, *rest))

    def derivatives(attend, grad):
        (gradient,) = grad(attend(x * 1, x.sin(), x.cos(), mask).sin().sum(), x, create_graph=True)
        return gradient, torch.autograd.grad(gradient.sin().sum(), x)

    fused = derivatives(lambda *operands: kernel(*operands, causal, None), grad)
    assert_same(
        fused, derivatives(lambda *operands: attend(*operands, 0 if causal else None), torch.autograd.grad)
    )


NORMS = {
    "batch": lambda x, w, b: torch.cudnn_batch_norm(x, w, b, None, None, True, 0.1, 0.01)[0],
    "frozen batch": lambda x, w, b: torch.cudnn_batch_norm(x, w, b, *x.new_ones(2, 4), False, 0.1, 0.01)[0],
    "rms": lambda x, w, b: aten._fused_rms_norm(x, [4], w, 0.01)[0],
    "plain rms": lambda x, w, b: aten._fused_rms_norm(x * w, [4, 4], None, 0.01)[0],
}


@pytest.mark.parametrize("by_all", [False, True])
@pytest.mark.parametrize(
    "functions", [[grad], [grad, grad], [grad, torch.autograd.grad], [torch.autograd.grad, grad]]
)
@pytest.mark.parametrize("name", NORMS)
def test_norms_to_the_third_derivative(name, functions, by_all):
    if "rms" in name and not hasattr(aten, "_fused_rms_norm_backward"):
        pytest.skip("this torch has no fused RMS norm")
    made = NORMS[name](data(3, 4, 4).requires_grad_(), *data(2, 4)).grad_fn.name()
    assert made.startswith("FusedRmsNorm" if "rms" in name else "CudnnBatchNorm")
    check_orders(NORMS[name], functions, by_all)
