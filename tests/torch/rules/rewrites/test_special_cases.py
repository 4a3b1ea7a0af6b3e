"""What the comparison in test_table.py cannot show: kinks, randomness, state, precision and size."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import purepen
from purepen._torch.rules.rewrites import norms

from .cases import CASES, bag, ctc, in_place, recurrent
from .harness import (
    assert_matches_finite_differences,
    assert_same,
    by_func,
    by_hand,
    by_vmap,
    case,
    flat,
    hooks_behind,
    in_a_batch_of_one,
    leaves,
    natively,
    on_nodes,
    penalty_gradients,
    replaced,
    ruled,
    score,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.jit.script` is deprecated",  # by torch's forward mode
    "ignore:LSTM with projections is not supported with oneDNN",
)
both_ways = pytest.mark.parametrize("way", [on_nodes, by_vmap])


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("fn", [F.hardsigmoid, lambda x: F.hardsigmoid(x * 1, inplace=True)])
def test_hardsigmoid_with_its_kinks(fn):
    (x,), expected = leaves([doubles(-4, -3, -1, 0, 2, 3, 4)]), doubles(0, 0, 1, 1, 1, 0, 0) / 6
    (native,) = torch.autograd.grad(fn(x).sum(), x)
    assert_same(native.float(), expected.float())
    assert_same(purepen.autograd.grad(fn(x).sum(), x, create_graph=True)[0], native)
    assert_same(vmap(grad(ruled(fn)))(x), native)
    assert_same(jvp(replaced(fn), (x,), (torch.ones_like(x),)), (doubles(0, 0, 2, 3, 5, 6, 6) / 6, expected))
    # The native kernels have the float32 nearest to 1/6, whatever the dtype.
    torch.testing.assert_close(
        penalty_gradients(fn, [x.float() + 0.5]),
        penalty_gradients(lambda x: F.relu6(x + 3) / 6, [x.float() + 0.5], by_hand),
    )


def test_hardsigmoid_in_place_writes_to_its_argument_in_forward_mode():
    fn, x = replaced(in_place(nn.Hardsigmoid(inplace=True))), doubles(-2, 0.5)
    assert_same(jvp(fn, (x,), (x,))[0], doubles(0, 0.75))


def test_sinc_has_its_true_curvature_at_zero():
    (x,) = leaves(doubles(0))
    (slope,) = purepen.autograd.grad(x.sinc(), x, create_graph=True)
    assert_same(torch.autograd.grad(slope, x)[0], doubles(-(math.pi**2) / 3)[0])


@pytest.mark.parametrize(
    "fn",
    [
        torch.square,
        lambda x: x**2.0,
        lambda x: (x * x * 3) ** 0.5,
        lambda x: x**-0.5,
        lambda x: F.embedding(torch.tensor([0]), x),
    ],
)
def test_common_nodes_are_not_hooked(fn):
    assert not hooks_behind(fn(torch.ones(2, 2, requires_grad=True)))


def test_a_rewrite_runs_after_its_transform_has_returned():
    def pulled(x):
        value, pull = torch.func.vjp(ruled(lambda x: score(F.mish(x))), x)
        return pull(torch.ones_like(value))[0].flatten()

    (x,) = CASES["mish"].inputs()
    assert_same((pulled(x), vmap(pulled)(x[None])[0]), (natively(F.mish, [x]),) * 2)


@pytest.mark.parametrize("name", ["normalize", "std", "bag-weighted", "grid-fixed"])
def test_inside_a_checkpoint(name):
    fn, inputs = CASES[name].fn, CASES[name].inputs()
    found = penalty_gradients(partial(checkpoint, fn, use_reentrant=False), inputs)
    assert_same(found, penalty_gradients(fn, inputs))


def test_a_fixed_grid_takes_no_indexing():
    fn, inputs = CASES["grid-fixed"].fn, CASES["grid-fixed"].inputs()
    traced = make_fx(lambda *xs: penalty_gradients(fn, xs))(*inputs)
    assert "gather" not in traced.code
    found = traced(*inputs)
    assert_same(found, penalty_gradients(fn, inputs, by_vmap))


def test_rrelu_draws_a_slope_for_each_sample_and_entry():
    x = doubles(-1, -1, 2).expand(50, 3)
    slopes = vmap(grad(replaced(lambda x: F.rrelu(x, 0.2, 0.4, True).sum())), randomness="different")(x)
    assert slopes[:, :2].unique().numel() == 100
    assert 0.2 <= slopes[:, :2].min() < 0.25 < 0.35 < slopes[:, :2].max() <= 0.4
    assert (slopes[:, 2] == 1).all()


@pytest.mark.parametrize("lengths", [None, [2, 4, 3]])
@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_recurrent_dropout_draws_the_native_masks(layer, lengths):
    layers = recurrent(layer(2, 3, 3, dropout=0.5, bidirectional=True, batch_first=True), lengths)
    inputs = layers.inputs()
    with torch.random.fork_rng(), torch.backends.cudnn.flags(enabled=False):  # which has its own generator
        torch.manual_seed(0)
        expected = natively(layers.fn, inputs)
        torch.manual_seed(0)
        assert_same(by_func(layers.fn, inputs), expected)


def test_packed_sequences_with_a_default_state_under_grad():
    lstm = nn.LSTM(2, 3).double()
    (x,) = case(None, (4, 3, 2)).inputs()

    def fn(x):
        padded = rnn.pad_sequence([x[:2, 0], x[:, 1], x[:1, 2]])
        packed = rnn.pack_padded_sequence(padded, [2, 4, 1], enforce_sorted=False)
        output, lengths = rnn.pad_packed_sequence(lstm(packed)[0])
        return output / lengths[:, None].to(x.device)

    assert_same(by_func(fn, [x]), natively(fn, [x]))


def test_unsorted_lengths_get_the_native_error():
    with pytest.raises(RuntimeError, match="sorted in decreasing order"):
        by_func(lambda x: rnn.pack_padded_sequence(x, [1, 2]).data, [torch.ones(2, 2)])


@pytest.mark.parametrize("options", [{"bidirectional": True}, {"bias": False, "num_layers": 2}])
def test_a_float32_lstm_has_the_float64_second_derivative(options):
    """On a CPU it is oneDNN's, which has no rule."""
    layers = recurrent(nn.LSTM(2, 3, batch_first=True, **options))
    inputs = [x / 2 for x in layers.inputs()]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        single = penalty_gradients(replaced(layers.fn), [x.float() for x in inputs])
    double = penalty_gradients(replaced(layers.fn), inputs)
    assert (single - double).norm() < 1e-4 * double.norm()


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_max_norm_is_a_write_to_the_weight(layer):
    ours, x, indices = layer(5, 4, max_norm=0.5).double(), doubles(1, 2)[:, None], torch.tensor([[0], [2]])
    theirs = copy.deepcopy(ours)

    def critic(table, x, indices):
        return (x * table(indices).flatten(1)).sum(1)

    found = purepen.per_sample_grads(critic, ours, x, kind="r1", args=(indices,))["weight"]
    theirs(indices).sum(-1).square().sum().backward()
    assert_same((found.sum(0), ours.weight), (theirs.weight.grad, theirs.weight))
    with pytest.raises(purepen.UnsupportedCritic, match='method="batch"'):
        purepen.penalty(critic, ours, x, kind="r1", args=(indices,), method="vmap")


def test_bags_scale_gradients_by_frequency_as_embeddings_do():
    (weight,) = leaves([torch.ones(5, 1, dtype=torch.float64)])
    total = bag(weight, mode="sum", scale_grad_by_freq=True).sum()
    assert_same(purepen.autograd.grad(total, weight, create_graph=True)[0].flatten(), doubles(1, 1, 1, 0, 1))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_each_sample_may_have_its_own_bags(mode):
    (weight,) = case(None, (5, 2)).inputs()
    indices, offsets = torch.tensor([[0, 1, 4], [3, 3, 2]]), torch.tensor([[0, 1], [0, 3]])

    def fn(indices, offsets):
        return F.embedding_bag(indices, weight, offsets, mode=mode, padding_idx=1)

    assert_same(vmap(replaced(fn))(indices, offsets), torch.stack(list(map(fn, indices, offsets))))


def test_the_low_level_embedding_bag():
    def fn(weight):
        return flat(*torch.embedding_bag(weight, torch.tensor([0, 2, 1]), torch.tensor([0, 2]), False, 1))

    (weight,) = case(fn).inputs()
    assert_same(on_nodes(fn, [weight]), natively(fn, [weight]))
    assert_matches_finite_differences(case(fn))


@both_ways
@pytest.mark.parametrize("per_channel", [False, True])
def test_learnable_fake_quantisation(per_channel, way):
    def fn(x, scale, zero_point):
        if per_channel:
            return torch._fake_quantize_learnable_per_channel_affine(x, scale, zero_point, 0, -3, 4, 0.5)
        return torch._fake_quantize_learnable_per_tensor_affine(x, scale[:1], zero_point[:1], -3, 4, 0.5)

    (x,) = case(fn, (3, 20)).inputs(dtype=torch.float32)
    inputs = [x, torch.tensor([0.3, 0.2, 0.5]), torch.tensor([1.2, -1.0, 0.0])]
    torch.testing.assert_close(in_a_batch_of_one(fn)(*inputs), fn(*inputs))
    torch.testing.assert_close(way(fn, inputs), natively(fn, inputs))
    assert penalty_gradients(fn, inputs, way).isfinite().all()


@both_ways
@pytest.mark.parametrize("name", ["cdist-exact", "cdist-to-itself", "pdist-2"])
def test_large_euclidean_distances_agree_with_small_ones(name, way, monkeypatch):
    fn, inputs = CASES[name].fn, [x + 1000 for x in CASES[name].inputs()]
    expected = way(fn, inputs), penalty_gradients(fn, inputs, way)
    monkeypatch.setattr(norms, "_MAX_DIFFERENCES", 0)
    assert_same((way(fn, inputs), penalty_gradients(fn, inputs, way)), expected)


@pytest.mark.parametrize(
    "fn", [F.pdist, lambda x: torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist")]
)
def test_large_euclidean_distances_do_not_hold_every_difference(fn):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.numel()), t)[1], lambda t: t):
        on_nodes(fn, [torch.ones(200, 200)])
    assert max(sizes) == 200 * 200


def test_distances_to_oneself_from_a_product():
    """Rounding leaves some of the diagonal at zero, and some just above."""
    (x,) = case(None, (30, 8)).inputs()
    exact = penalty_gradients(lambda x: torch.cdist(x, x, compute_mode="donot_use_mm_for_euclid_dist"), [x])
    found = penalty_gradients(lambda x: torch.cdist(x, x), [x])
    assert (found - exact).norm() < 1e-6 * exact.norm()


def test_an_impossible_alignment_has_infinite_loss():
    (x,) = CASES["ctc"].inputs()
    fn = partial(ctc, steps=(3, 3), reduction="none")
    assert fn(x)[0] == math.inf
    assert_same(in_a_batch_of_one(fn)(x), fn(x))


@pytest.mark.parametrize(
    "name",
    [
        "mish",
        "norm",
        "cosine",
        "std",
        "cdist-2",
        "cdist-product",
        "bag-max",
        "lp-pool-1d",
        "multi-margin",
        "sinc",
        "logit",
        "ctc",
    ],
)
def test_nan_shows_in_the_result(name):
    inputs = CASES[name].inputs()
    inputs[0].flatten()[2] = math.nan
    assert in_a_batch_of_one(CASES[name].fn)(*inputs).isnan().any()
    assert on_nodes(CASES[name].fn, inputs).isnan().any() >= natively(CASES[name].fn, inputs).isnan().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name",
    [
        "mish",
        "norm",
        "normalize",
        "cosine",
        "renorm",
        "std",
        "weight-norm",
        "cdist-2",
        "cdist-product",
        "dist",
        "gru",
        "gru-cell",
        "lstm-cell",
        "lstm-projected",
        "rnn-tanh",
        "bag-mean",
        "multi-margin",
        "multilabel-margin",
        "soft-margin",
        "ctc",
        "bilinear",
        "affine-grid",
        "logaddexp",
        "atan2",
        "lp-pool-1d",
        "grid-2d-bilinear-border-False",
    ],
)
def test_autocast_gives_the_native_dtype(name, dtype, device):
    fn, inputs = CASES[name].fn, [x.to(dtype) for x in CASES[name].inputs()]
    # cuDNN's recurrent layers take float16 whatever autocast asks for.
    with torch.autocast(device.type, torch.bfloat16), torch.backends.cudnn.flags(enabled=False):
        actual, expected = in_a_batch_of_one(fn)(*inputs), fn(*inputs)
        gradients, native = on_nodes(fn, inputs), natively(fn, inputs)
        assert penalty_gradients(fn, inputs).isfinite().all()
    for ours, theirs in [(actual, expected), (gradients, native)]:
        assert ours.dtype == theirs.dtype
        assert (ours - theirs).norm() <= 4 * torch.finfo(torch.bfloat16).eps * theirs.norm()
