"""Why each family has a rule. A case skips once torch has mended it: its rule can then be retired."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, vmap

from .cases import CASES
from .harness import assert_same, by_hand, by_vmap, natively, on_nodes, penalty_gradients, ruled, score


def assert_fails_natively(check, match, ours=on_nodes, theirs=by_hand):
    check(ours)
    try:
        check(theirs)
    except (RuntimeError, AssertionError, UserWarning) as error:
        message = str(error)
    else:
        pytest.skip("this version of torch gets it right")
    assert match in message


def finite_at(fn, *inputs):
    def check(way):
        assert penalty_gradients(fn, inputs, way).isfinite().all(), "not finite"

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
    assert_fails_natively(finite_at(CASES[name].fn, *CASES[name].inputs()), "is not implemented")


def test_hardsigmoid_has_no_second_derivative():
    assert_fails_natively(finite_at(F.hardsigmoid, torch.ones(2)), "is not implemented")


@pytest.mark.parametrize(
    "name",
    [
        "norm",
        "normalize",
        "cosine",
        "renorm",
        "std",
        "std-mean",
        "dist",
        "pairwise-distance",
        "cdist-product",
        "lp-pool-1d",
        "angle",
        "sgn",
        "atan2",
        "sinc",
        "logit",
    ],
)
def test_nan_at_zero(name):
    zeros = list(map(torch.zeros_like, CASES[name].inputs()))
    if name == "atan2" and natively(CASES[name].fn, zeros).isnan().any():
        pytest.skip("in torch 2.8 even an ordinary backward pass is NaN at the origin")
    assert_fails_natively(finite_at(CASES[name].fn, *zeros), "not finite")


@pytest.mark.parametrize("name", ["mish", "logaddexp", "logaddexp2"])
def test_nan_at_large_values(name):
    large = (200 * x for x in CASES[name].inputs(dtype=torch.float32))
    assert_fails_natively(finite_at(CASES[name].fn, *large), "not finite")


@pytest.mark.parametrize(
    ("name", "twin"),
    [
        ("weight-norm-last", lambda v, g: g * v / v.square().sum(0).sqrt()),
        (
            "embedding-frequency",
            lambda w: (rows := w[[0, 2, 2]]).detach().lerp(rows, w.new_tensor([[1], [0.5], [0.5]])),
        ),
    ],
)
def test_silently_wrong(name, twin):
    fn, inputs = CASES[name].fn, CASES[name].inputs()
    expected = penalty_gradients(twin, inputs, by_hand)
    assert_fails_natively(lambda way: assert_same(penalty_gradients(fn, inputs, way), expected), "not close")


@pytest.mark.parametrize("name", ["det-3", "det-4"])
def test_nan_where_singular_values_tie(name):
    def without_rules(fn, inputs):
        return vmap(grad(lambda x: score(fn(x))))(inputs[0][None]).flatten()

    at_identity = finite_at(CASES[name].fn, torch.zeros_like(*CASES[name].inputs()))
    assert_fails_natively(at_identity, "not finite", by_vmap, without_rules)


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
            for name in [
                "bilinear",
                "affine-grid",
                "nearest-exact",
                "unfold",
                "soft-margin",
                "renorm",
                "pdist-2",
            ]
        ),
    ],
)
def test_refused_or_slow_under_vmap(name, match):
    def check(fn):
        with warnings.catch_warnings(action="error"):
            vmap(grad(lambda *inputs: score(fn(*inputs))))(*CASES[name].inputs(2))

    assert_fails_natively(check, match, ruled(CASES[name].fn), CASES[name].fn)


@pytest.mark.parametrize("layer", [torch.nn.RNN, torch.nn.GRU, torch.nn.LSTM, torch.nn.GRUCell])
def test_recurrent_layers_are_refused_by_vmap(layer, device):
    def fn(x):
        return module(x)[0].sum()

    module = layer(2, 3).double()
    on_a_gpu = "batching rule" if layer is torch.nn.GRUCell else "Cannot access storage"
    assert_fails_natively(
        lambda fn: vmap(grad(fn))(torch.ones(4, 3, 2, dtype=torch.float64)),
        "broadcast shape" if device.type == "cpu" else on_a_gpu,
        ruled(fn),
        fn,
    )
