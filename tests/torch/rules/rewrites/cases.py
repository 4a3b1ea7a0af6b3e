"""At least one call of every op that has a rule or a replacement."""

import itertools
import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import linalg, nn
from torch.nn.utils import rnn

from .harness import case, flat

ROWS = (3, 4)
PAIR = (ROWS, ROWS)


def ints(values, like):
    return torch.tensor(values, device=like.device)


def in_place(op):
    """What ``op`` leaves in its argument."""

    def fn(x):
        x = 3 * x
        op(x)
        return x

    return fn


def recurrent(module, lengths=None):
    """A layer as a function of its input, initial state and parameters."""
    names, parameters = zip(*module.named_parameters(), strict=True)
    is_cell = isinstance(module, nn.RNNCellBase)
    module.flatten_parameters = lambda: None  # on a GPU it asks for the memory of torch.func's tensors
    rows = (3,) if is_cell else (module.num_layers * (1 + module.bidirectional), 3)
    states = [(*rows, getattr(module, "proj_size", 0) or module.hidden_size)]
    if isinstance(module, nn.LSTM | nn.LSTMCell):
        states.append((*rows, module.hidden_size))

    def fn(x, *rest):
        state = rest[:2] if len(states) == 2 else rest[0]
        weights = dict(zip(names, rest[len(states) :], strict=True))
        if lengths:
            x = rnn.pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=False)
        result = torch.func.functional_call(module, weights, (x, state))
        if is_cell:
            return flat(*result)
        output, final = result
        if lengths:
            output, _ = rnn.pad_packed_sequence(output, module.batch_first, 0.5, total_length=5)
        return flat(output, *final)

    data = (3, 2) if is_cell else (3, 4, 2) if module.batch_first else (4, 3, 2)
    return case(fn, data, *states, *(p.shape for p in parameters), on_meta=not lengths)


def bag(w, indices=(1, 2, 2, 0, 0, 4, 1), offsets=(0, 3, 3, 5), **options):
    return F.embedding_bag(ints(indices, w), w, offsets and ints(offsets, w), **options)


def ctc(x, targets=((1, 1, 2), (2, 0, 0)), steps=(5, 3), lengths=(3, 1), **options):
    return F.ctc_loss(x.log_softmax(-1), ints(targets, x), steps, lengths, **options)


def segments(x, reduce, **options):
    options = {k: ints(v, x) if isinstance(v, list) else v for k, v in options.items()}
    return torch.segment_reduce(x, reduce, **options)


def on_a_fixed_grid(x, **options):
    shape = (2, *(3, 2, 2)[: x.ndim - 2], x.ndim - 2)
    grid = 1.3 * torch.arange(math.prod(shape), dtype=x.dtype, device=x.device).sin().view(shape)
    return F.grid_sample(x, grid, align_corners=False, **options)


CASES = {
    "mish": case(F.mish),
    "mish-in-place": case(in_place(nn.Mish(inplace=True))),
    "rrelu": case(F.rrelu),
    "rrelu-torch": case(lambda x: torch.rrelu(x, 0.1, 0.5)),
    "rrelu-in-place": case(in_place(F.rrelu_)),
    "norm": case(torch.norm),
    "norm-method": case(lambda x: x.norm(dim=1, keepdim=True)),
    "norm-complex": case(lambda x, y: torch.complex(x, y).norm(dim=0), *PAIR),
    "linalg-norm": case(lambda x: linalg.norm(x, axis=1, keepdims=True)),
    "linalg-norm-vector": case(lambda x: linalg.norm(x, 3, 0)),
    "linalg-norm-matrix": case(lambda x: linalg.norm(x, "fro")),
    "matrix-norm": case(linalg.matrix_norm, (2, 3, 4)),
    "norm-scalar": case(lambda x: linalg.vector_norm(x, dim=0), ()),
    "normalize": case(F.normalize),
    "normalize-short": case(lambda x: F.normalize(x, 3, 0, eps=1.2)),
    "cosine": case(F.cosine_similarity, ROWS, (4,)),
    "cosine-short": case(partial(F.cosine_similarity, dim=0, eps=1.5), *PAIR, true_gradient=False),
    "renorm": case(lambda x: torch.renorm(x, 2, 0, 1.8)),
    "renorm-method": case(lambda x: x.renorm(p=3, dim=-1, maxnorm=1.2)),
    "renorm-in-place": case(in_place(lambda x: x.renorm_(2, 0, 5))),
    "weight-norm": case(torch._weight_norm, (3, 2, 2), (3, 1, 1)),
    "weight-norm-last": case(lambda v, g: torch._weight_norm(v, g, 1), ROWS, (1, 4)),
    "weight-norm-vector": case(torch._weight_norm, (3,), (3,)),
    "weight-norm-whole": case(lambda v, g: torch._weight_norm(v, g[0], -1), ROWS, (1,)),
    "weight-norm-from-end": case(lambda v, g: torch._weight_norm(v, g, -2), (2, 3, 2), (1, 3, 1)),
    "std": case(torch.std),
    "std-method": case(lambda x: x.std(0, unbiased=False, keepdim=True)),
    "std-mean": case(lambda x: flat(*torch.std_mean(x, dim=1, correction=0))),
    "cdist-many-rows": case(torch.cdist, (26, 2), (3, 2)),
    "cdist-product": case(partial(torch.cdist, compute_mode="use_mm_for_euclid_dist"), (2, 3, 4), (2, 4)),
    "cdist-exact": case(partial(torch.cdist, compute_mode="donot_use_mm_for_euclid_dist"), (26, 2), (3, 2)),
    "cdist-many-rows-to-itself": case(lambda x: torch.cdist(x, x).triu(1), (26, 2)),
    "cdist-to-itself": case(lambda x: torch.cdist(x, x)),
    "pairwise-distance": case(nn.PairwiseDistance(eps=0, keepdim=True), *PAIR),
    "rnn-tanh": recurrent(nn.RNN(2, 3, batch_first=True)),
    "rnn-relu": recurrent(nn.RNN(2, 3, 2, nonlinearity="relu", bias=False)),
    "gru": recurrent(nn.GRU(2, 3, 2, bidirectional=True)),
    "gru-packed": recurrent(nn.GRU(2, 3, batch_first=True), [2, 4, 2]),
    "lstm": recurrent(nn.LSTM(2, 3, batch_first=True, bidirectional=True)),
    "lstm-projected": recurrent(nn.LSTM(2, 3, 2, bias=False, proj_size=2)),
    "lstm-packed": recurrent(nn.LSTM(2, 3, 2, bidirectional=True, proj_size=1), [1, 3, 2]),
    "rnn-tanh-cell": recurrent(nn.RNNCell(2, 3)),
    "rnn-relu-cell": recurrent(nn.RNNCell(2, 3, bias=False, nonlinearity="relu")),
    "gru-cell": recurrent(nn.GRUCell(2, 3)),
    "lstm-cell": recurrent(nn.LSTMCell(2, 3)),
    "pad-sequence": case(lambda x: rnn.pad_sequence([x[:1], x])),
    "pad-sequence-left": case(lambda x: rnn.pad_sequence([x[:1], x], True, 2.0, "left")),
    "embedding-sparse": case(
        lambda w: F.embedding(ints([[0, 2], [2, 1]], w), w, -2, sparse=True), true_gradient=False
    ),
    "embedding-frequency": case(
        lambda w: torch.embedding(w, ints([0, 2, 2], w), -1, True), true_gradient=False
    ),
    "bag-weighted": case(lambda w, s: bag(w, mode="sum", per_sample_weights=s), (5, 2), (7,)),
    "bag-last-offset": case(partial(bag, offsets=(0, 2, 7), include_last_offset=True), (5, 2)),
    "bag-sparse": case(partial(bag, mode="mean", sparse=True), (5, 2)),
    "gather-sparse": case(lambda x: torch.gather(x, 1, ints([[0, 0], [3, 1]], x), sparse_grad=True)),
    "gather-sparse-method": case(lambda x: x.gather(0, ints([[0, 2]], x), sparse_grad=True)),
    "segments-offsets": case(partial(segments, reduce="mean", offsets=[1, 2, 4]), (5, 2)),
    "segments-axis": case(partial(segments, reduce="max", lengths=[[1, 3], [2, 2]], axis=1), (2, 4, 2)),
    "multi-margin": case(lambda x: F.multi_margin_loss(x, ints([0, 3, 1], x))),
    "multi-margin-weighted": case(
        lambda x: F.multi_margin_loss(
            x, ints([0, 3, 1], x), 2, 0.5, ints([1, 2, 3, 4], x).to(x.dtype), reduction="none"
        )
    ),
    "multi-margin-single": case(lambda x: F.multi_margin_loss(x, ints(2, x), reduction="none"), (4,)),
    "multilabel-margin": case(
        lambda x: F.multilabel_margin_loss(x, ints([[3, 0, -1, 1], [-1, 2, 0, 0], [1, 1, 2, 0]], x))
    ),
    "multilabel-margin-single": case(
        lambda x: F.multilabel_margin_loss(x, ints([3, -1, 0, 0], x), reduction="none"), (4,)
    ),
    "soft-margin": case(lambda x, y: F.soft_margin_loss(x, y.detach().sign(), reduction="sum"), *PAIR),
    "ctc": case(ctc, (5, 2, 3)),
    "ctc-joined": case(partial(ctc, targets=(0, 1, 1), lengths=(1, 2), blank=2, reduction="none"), (5, 2, 3)),
    "ctc-empty-target": case(partial(ctc, lengths=(2, 0), reduction="sum"), (5, 2, 3)),
    "ctc-impossible": case(partial(ctc, steps=(3, 3), zero_infinity=True), (5, 2, 3)),
    "ctc-single": case(partial(ctc, targets=(1, 2), steps=(4,), lengths=(2,), reduction="none"), (4, 3)),
    "ctc-lengths-in-tensors": case(
        lambda x: ctc(x, steps=torch.tensor([5, 3]), lengths=torch.tensor([3, 1])), (5, 2, 3)
    ),
    "bilinear": case(F.bilinear, (2, 3, 2), (2, 3, 4), (5, 2, 4), (5,)),
    "affine-grid": case(lambda t: F.affine_grid(t, (2, 1, 3, 4), align_corners=False), (2, 2, 3)),
    "affine-grid-3d": case(lambda t: F.affine_grid(t, (2, 1, 2, 3, 4), align_corners=True), (2, 3, 4)),
    "nearest-exact": case(lambda x: F.interpolate(x, (3, 7), mode="nearest-exact"), (1, 2, 5, 4)),
    "nearest-exact-factor": case(
        lambda x: F.interpolate(x, scale_factor=0.7, mode="nearest-exact"), (1, 1, 5, 4, 6)
    ),
    "unfold": case(lambda x: x.unfold(1, 3, 2), (2, 8, 2)),
    "lp-pool-1d": case(lambda x: F.lp_pool1d(x, 2, 3, 2, ceil_mode=True), (1, 2, 6)),
    "lp-pool-2d": case(lambda x: F.lp_pool2d(x.abs(), 1.5, (2, 3)), (1, 1, 4, 6)),
    "lp-pool-3d": case(nn.LPPool3d(4, 2), (1, 1, 2, 2, 4)),
    "logaddexp": case(torch.logaddexp, ROWS, (4,)),
    "logaddexp2": case(torch.logaddexp2, ROWS, (4,)),
    "logcumsumexp": case(lambda x: x.logcumsumexp(-1)[:, :4], (2, 5)),
    "dist": case(torch.dist, ROWS, (4,)),
    "atan2": case(torch.atan2, ROWS, (4,)),
    "angle": case(lambda x, y: torch.complex(x, y).angle(), *PAIR),
    "sgn": case(lambda x, y: torch.complex(x, y).sgn().real, *PAIR),
    "sinc": case(lambda x: torch.sinc(x / 10)),
    "logit": case(partial(torch.logit, eps=0.125)),
    "grid-fixed": case(partial(on_a_fixed_grid, mode="bicubic", padding_mode="reflection"), (2, 2, 3, 4)),
    "grid-fixed-3d": case(on_a_fixed_grid, (2, 2, 3, 4, 2)),
    "grid_sampler": case(
        lambda x, grid: torch.grid_sampler(x, grid, 0, 1, False), (1, 2, 3, 4), (1, 3, 2, 2)
    ),
}
for p in (0, 0.5, 1, 1.5, 2, 3, math.inf):
    CASES[f"cdist-{p}"] = case(partial(torch.cdist, p=p), (2, 1, 3, 4), (2, 2, 4))
    CASES[f"pdist-{p}"] = case(partial(F.pdist, p=p))
for p in (-1, 0.5, 1, 2, 2.5, math.inf):
    CASES[f"vector-norm-{p}"] = case(partial(linalg.vector_norm, ord=p, dim=-1))
for mode in ("sum", "mean", "max"):
    CASES[f"bag-{mode}"] = case(partial(bag, mode=mode), (5, 2))
    CASES[f"bag-{mode}-padded"] = case(
        partial(bag, indices=((1, 0, 4), (4, 4, 4)), offsets=None, mode=mode, padding_idx=-1), (5, 2)
    )
for reduce in ("sum", "mean", "max", "min", "prod"):
    CASES[f"segments-{reduce}"] = case(
        partial(segments, reduce=reduce, lengths=[2, 0, 3], initial=0.5), (5, 2)
    )
for (rank, mode), padding, corners in itertools.product(
    [(2, "bilinear"), (2, "nearest"), (2, "bicubic"), (3, "bilinear"), (3, "nearest")],
    ["zeros", "border", "reflection"],
    [False, True],
):
    CASES[f"grid-{rank}d-{mode}-{padding}-{corners}"] = case(
        partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=corners),
        (2, 2, *(3, 4, 1)[:rank]),
        (2, *(3, 2, 1)[:rank], rank),
    )
for size in (2, 3, 4):
    CASES[f"det-{size}"] = case(
        lambda x: (x + torch.eye(x.shape[-1], device=x.device)).det(), (2, size, size)
    )

# Kernels whose nodes no public spelling leaves on a CPU. `torch.func` cannot take all of them.
KERNELS = {
    "norm-kernel": case(lambda x: torch.ops.aten.norm.Scalar(x, 2)),
    "norm-kernel-dtype": case(lambda x: torch.ops.aten.norm.ScalarOpt_dtype(x, 3, dtype=x.dtype)),
    "norm-kernel-dims": case(
        lambda x: torch.ops.aten.norm(x, None, [-1, 0], False, dtype=x.dtype), (2, 3, 4)
    ),
    "ctc-kernel": case(
        lambda x: torch._ctc_loss(x.log_softmax(2), ints([[1, 2]], x), ints([4], x), ints([2], x))[0],
        (4, 1, 3),
    ),
}
