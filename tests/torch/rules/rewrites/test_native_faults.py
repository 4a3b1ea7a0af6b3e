"""Why each family is rewritten. A case skips once torch has mended it: its rewrite can then be retired."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from .cases import CASES
from .harness import assert_same, flat, penalty_gradients, rewritten, score


def assert_fails_natively(check, fn, match):
    check(rewritten(fn))
    try:
        check(fn)
    except (RuntimeError, AssertionError, UserWarning) as error:
        message = str(error)
    else:
        pytest.skip("this version of torch gets it right")
    assert match in message


def finite_at(*inputs):
    def check(fn):
        assert flat(*penalty_gradients(fn, inputs)).isfinite().all(), "not finite"

    return check


@pytest.mark.parametrize(
    "name",
    [
        "cdist-2",
        "pdist-1",
        "bag-mean",
        "segments-sum",
        "multi-margin",
        "multilabel-margin",
        "ctc",
        "grid-2d-bilinear-zeros-True",
    ],
)
def test_no_second_derivative(name):
    assert_fails_natively(finite_at(*CASES[name].inputs()), CASES[name].fn, "is not implemented")


def test_hardsigmoid_has_no_second_derivative():
    assert_fails_natively(finite_at(torch.ones(2)), F.hardsigmoid, "is not implemented")


@pytest.mark.parametrize(
    "name",
    [
        "norm",
        "normalize",
        "cosine",
        "renorm",
        "std",
        "std-mean",
        "dist-4",
        "pairwise-distance",
        "cdist-product",
        "lp-pool-1d",
        "angle-0",
        "sgn-2",
        "atan2-0",
        "sinc-0",
        "logit-0",
    ],
)
def test_nan_at_zero(name):
    zeros = map(torch.zeros_like, CASES[name].inputs())
    assert_fails_natively(finite_at(*zeros), CASES[name].fn, "not finite")


@pytest.mark.parametrize("name", ["mish", "logaddexp-0", "logaddexp2-2"])
def test_nan_at_large_values(name):
    large = (200 * x for x in CASES[name].inputs(dtype=torch.float32))
    assert_fails_natively(finite_at(*large), CASES[name].fn, "not finite")


def test_weight_norm_is_silently_wrong():
    inputs = CASES["weight-norm-last"].inputs()
    expected = penalty_gradients(lambda v, g: g * v / v.square().sum(0).sqrt(), inputs)
    assert_fails_natively(
        lambda fn: assert_same(penalty_gradients(fn, inputs), expected),
        CASES["weight-norm-last"].fn,
        "not close",
    )


@pytest.mark.parametrize(
    ("name", "match"),
    [
        ("rrelu", "vmap"),
        ("lstm-packed", "_pack_padded_sequence"),
        ("pad-sequence", "vmap"),
        ("gather-sparse", "Sparse"),
        ("embedding-sparse", "Sparse"),
        *(
            (name, "batching rule")
            for name in ["bilinear", "affine-grid", "nearest-exact", "unfold", "unpool-2d", "soft-margin"]
        ),
    ],
)
def test_refused_or_slow_under_vmap(name, match):
    def check(fn):
        with warnings.catch_warnings(action="error"):
            vmap(grad(lambda *inputs: score(fn(*inputs))))(*CASES[name].inputs(2))

    assert_fails_natively(check, CASES[name].fn, match)


@pytest.mark.parametrize("layer", [torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM, torch.nn.GRUCell])
def test_recurrent_layers_are_refused_by_vmap(layer, device):
    module = layer(2, 3).double()
    on_a_gpu = "batching rule" if layer is torch.nn.GRUCell else "Cannot access storage"
    assert_fails_natively(
        lambda fn: vmap(grad(fn))(torch.ones(4, 3, 2, dtype=torch.float64)),
        lambda x: module(x)[0].sum(),
        "broadcast shape" if device.type == "cpu" else on_a_gpu,
    )
