"""What the comparison in test_table.py cannot show: kinks, randomness, purity, precision and size."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad, vmap
from torch.nn.utils import rnn

from purepen._torch.rules.rewrites import distances

from .cases import CASES, bag, ctc, in_place, recurrent
from .harness import (
    Rewriting,
    assert_same,
    case,
    flat,
    penalty_gradients,
    rewritten,
    score,
    value_and_gradients,
)


def doubles(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("fn", [F.hardsigmoid, lambda x: F.hardsigmoid(x * 1, inplace=True)])
def test_hardsigmoid_with_its_kinks(fn):
    x = doubles(-4, -3, -1, 0, 2, 3, 4)
    slopes = vmap(grad(rewritten(fn)))(x)
    assert_same(rewritten(fn)(x), doubles(0, 0, 2, 3, 5, 6, 6) / 6)
    assert_same(slopes, doubles(0, 0, 1, 1, 1, 0, 0) / 6)
    # The native slope is the float32 nearest to 1/6, whatever the dtype.
    torch.testing.assert_close(slopes.float(), grad(lambda x: fn(x).sum())(x.float()))
    assert torch.autograd.gradgradcheck(rewritten(fn), (x + 0.5).requires_grad_())


def test_hardsigmoid_in_place_writes_to_its_argument():
    fn = in_place(nn.Hardsigmoid(inplace=True))
    assert_same(rewritten(fn)(doubles(-2, 0.5)), doubles(0, 0.75))


def test_sinc_has_its_true_curvature_at_zero():
    assert_same(grad(grad(rewritten(torch.sinc)))(doubles(0)[0]), doubles(-(math.pi**2) / 3)[0])


def test_rrelu_draws_a_slope_for_each_sample_and_entry():
    x = doubles(-1, -1, 2).expand(50, 3)
    slopes = vmap(grad(rewritten(lambda x: F.rrelu(x, 0.2, 0.4, True).sum())), randomness="different")(x)
    assert slopes[:, :2].unique().numel() == 100
    assert 0.2 <= slopes[:, :2].min() < 0.25 < 0.35 < slopes[:, :2].max() <= 0.4
    assert (slopes[:, 2] == 1).all()


def test_native_channel_shuffle_gains_a_derivative():
    (x,) = case(None, (1, 6, 2, 2)).inputs()
    fn = rewritten(lambda x: F.native_channel_shuffle(x, 2))
    assert_same(fn(x), F.native_channel_shuffle(x, 2))
    assert torch.autograd.gradcheck(fn, x.requires_grad_())


@pytest.mark.parametrize("lengths", [None, [2, 4, 3]])
@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_recurrent_dropout_draws_the_native_masks(layer, lengths):
    layers = recurrent(layer(2, 3, 3, dropout=0.5, bidirectional=True, batch_first=True), lengths)
    inputs = layers.inputs()
    with torch.random.fork_rng(), torch.backends.cudnn.flags(enabled=False):  # which has its own generator
        torch.manual_seed(0)
        _, (expected, *_) = value_and_gradients(layers.fn, inputs)
        torch.manual_seed(0)
        with Rewriting() as mode:
            actual = grad(lambda *xs: score(layers.fn(*xs)))(*inputs)
    assert mode.used & {torch.gru, torch.lstm}
    assert_same(actual, expected)


def test_packed_sequences_with_a_default_state_under_grad():
    lstm = nn.LSTM(2, 3).double()
    (x,) = case(None, (4, 3, 2)).inputs()

    def fn(x):
        padded = rnn.pad_sequence([x[:2, 0], x[:, 1], x[:1, 2]])
        packed = rnn.pack_padded_sequence(padded, [2, 4, 1], enforce_sorted=False)
        output, lengths = rnn.pad_packed_sequence(lstm(packed)[0])
        return output / lengths[:, None].to(x.device)

    assert_same(grad(lambda x: score(rewritten(fn)(x)))(x), value_and_gradients(fn, [x])[1][0])


@pytest.mark.parametrize("name", ["gru", "lstm", "rnn-relu"])
def test_recurrent_layers_off_the_cpu_are_rewritten_under_plain_autograd(name):
    with Rewriting() as mode:
        penalty_gradients(CASES[name].fn, [x.to("meta") for x in CASES[name].inputs()])
    assert mode.used & {torch.gru, torch.lstm, torch.rnn_relu}


def test_float32_lstm_has_the_float64_second_derivative():
    inputs = [x / 2 for x in CASES["lstm"].inputs()]
    fn = rewritten(CASES["lstm"].fn)
    single = flat(*penalty_gradients(fn, [x.float() for x in inputs]))
    double = flat(*penalty_gradients(fn, inputs))
    assert (single - double).norm() < 1e-4 * double.norm()


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_max_norm_leaves_the_weight_alone(layer):
    module = layer(3, 4, max_norm=0.01)
    before, version = module.weight.clone(), module.weight._version
    output = rewritten(module)(torch.tensor([[0, 2]]))
    assert torch.equal(module.weight, before)
    assert module.weight._version == version
    torch.testing.assert_close(output, module(torch.tensor([[0, 2]])))


def test_bags_scale_gradients_by_frequency_as_embeddings_do():
    fn = rewritten(partial(bag, mode="sum", scale_grad_by_freq=True))
    assert_same(
        grad(lambda w: fn(w).sum())(torch.ones(5, 1, dtype=torch.float64)).flatten(), doubles(1, 1, 1, 0, 1)
    )


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_each_sample_may_have_its_own_bags(mode):
    (weight,) = case(None, (5, 2)).inputs()
    indices, offsets = torch.tensor([[0, 1, 4], [3, 3, 2]]), torch.tensor([[0, 1], [0, 3]])

    def fn(indices, offsets):
        return F.embedding_bag(indices, weight, offsets, mode=mode, padding_idx=1)

    assert_same(vmap(rewritten(fn))(indices, offsets), torch.stack(list(map(fn, indices, offsets))))


def test_the_low_level_embedding_bag():
    def fn(weight):
        return flat(*torch.embedding_bag(weight, torch.tensor([0, 2, 1]), torch.tensor([0, 2]), False, 1))

    (weight,) = case(fn).inputs()
    assert_same(value_and_gradients(rewritten(fn), [weight]), value_and_gradients(fn, [weight]))
    assert torch.autograd.gradgradcheck(rewritten(fn), weight.requires_grad_())


@pytest.mark.parametrize("per_channel", [False, True])
def test_learnable_fake_quantisation(per_channel):
    def fn(x, scale, zero_point):
        if per_channel:
            return torch._fake_quantize_learnable_per_channel_affine(x, scale, zero_point, 0, -3, 4, 0.5)
        return torch._fake_quantize_learnable_per_tensor_affine(x, scale[:1], zero_point[:1], -3, 4, 0.5)

    (x,) = case(fn, (3, 20)).inputs(dtype=torch.float32)
    inputs = [x, torch.tensor([0.3, 0.2, 0.5]), torch.tensor([1.2, -1.0, 0.0])]
    expected = value_and_gradients(fn, inputs)
    torch.testing.assert_close(value_and_gradients(rewritten(fn), inputs), expected)
    batch = vmap(grad(lambda *xs: score(rewritten(fn)(*xs))))(*(x[None] for x in inputs))
    torch.testing.assert_close(batch[0], expected[1][0])
    assert flat(*penalty_gradients(rewritten(fn), inputs)).isfinite().all()


@pytest.mark.parametrize("name", ["cdist-exact", "cdist-to-itself", "pdist-2"])
def test_large_euclidean_distances_agree_with_small_ones(name, monkeypatch):
    fn, inputs = rewritten(CASES[name].fn), [x + 1000 for x in CASES[name].inputs()]
    expected = value_and_gradients(fn, inputs), penalty_gradients(fn, inputs)
    monkeypatch.setattr(distances, "_MAX_DIFFERENCES", 0)
    assert_same((value_and_gradients(fn, inputs), penalty_gradients(fn, inputs)), expected)
    assert_same(vmap(fn)(*(x[None] for x in inputs))[0], expected[0][0])


@pytest.mark.parametrize("fn", [F.pdist, lambda x: torch.cdist(x, x)])
def test_large_euclidean_distances_do_not_hold_every_difference(fn):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        rewritten(fn)(torch.ones(200, 200, requires_grad=True))
    assert max(sizes) == 200 * 200


def test_distances_to_oneself_are_exactly_zero_from_a_product():
    (x,) = case(None, (30, 8)).inputs(dtype=torch.float32)
    assert not rewritten(torch.cdist)(x, x).diagonal().any()


def test_an_impossible_alignment_has_infinite_loss():
    (x,) = CASES["ctc"].inputs()
    fn = partial(ctc, steps=(3, 3), reduction="none")
    assert fn(x)[0] == math.inf
    assert_same(rewritten(fn)(x), fn(x))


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
        "sinc-0",
        "logit-0",
        "ctc",
    ],
)
def test_nan_shows_in_the_result(name):
    inputs = CASES[name].inputs()
    inputs[0].flatten()[2] = math.nan
    assert rewritten(CASES[name].fn)(*inputs).isnan().any()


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
        "dist-4",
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
        "unpool-2d",
        "logaddexp-0",
        "atan2-0",
        "lp-pool-1d",
        "grid-2d-bilinear-border-False",
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
def test_autocast_gives_the_native_dtype(name, dtype, device):
    fn, inputs = CASES[name].fn, [x.to(dtype) for x in CASES[name].inputs()]
    with torch.autocast(device.type, torch.bfloat16):
        actual, expected = vmap(rewritten(fn))(*(x[None] for x in inputs))[0], fn(*inputs)
    assert actual.dtype == expected.dtype
    assert (actual - expected).norm() <= 4 * torch.finfo(torch.bfloat16).eps * expected.norm()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.cdist(x, x.T),
        lambda x: torch.cdist(x, x, -1.0),
        lambda x: torch.cdist(x, x, compute_mode="fast"),
        lambda x: F.pdist(x[0]),
        lambda x: x.long().norm(),
        lambda x: torch.linalg.norm(x[0], "fro"),
        lambda x: x.renorm(2, 5, 1.0),
        lambda x: F.embedding_bag(x[0].long(), x),
        lambda x: F.embedding_bag(x.long(), x, mode="median"),
        lambda x: F.embedding(x.long(), x, padding_idx=9, sparse=True),
        lambda x: F.multi_margin_loss(x, x[0].long()),
        lambda x: torch.segment_reduce(x, "median", lengths=torch.tensor([3])),
    ],
)
def test_bad_arguments_get_the_native_error(call):
    errors = []
    for fn in (call, rewritten(call)):
        with pytest.raises((RuntimeError, ValueError, IndexError, AssertionError)) as error:
            fn(torch.ones(3, 4))
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]
