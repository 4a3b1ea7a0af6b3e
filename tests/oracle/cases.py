"""A case for every translation. Related calls share a case, because compiling is what takes time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

aten = torch.ops.aten
INF = float("inf")


class Case(NamedTuple):
    fn: Callable
    data: tuple
    """For each input, the shape to draw or a list of exact values."""
    reference: Callable | None

    def inputs(self) -> list[torch.Tensor]:
        torch.manual_seed(0)
        make = {tuple: torch.randn, list: torch.tensor}
        return [make[type(each)](each, dtype=torch.float64, requires_grad=True) for each in self.data]


CASES: dict[str, Case] = {}
NUMERICAL = "finite differences of torch's gradient"


def case(*data, reference=None):
    def register(fn):
        CASES[fn.__name__] = Case(fn, data, reference)
        return fn

    return register


def rows(*results):
    """One output of many that have one shape, which is quicker to compile than many outputs."""
    return torch.stack(results)


def flat(*results):
    return torch.cat([result.flatten() for result in results])


KINKS = [-3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 3.0, 6.0, -4.2, 0.3, 1.7, 25.0]
TIES = [[1.0, 2.0, 2.0, -2.0], [0.0, 0.0, 0.0, 0.0], [2.0, -2.0, -2.0, 1.0]]
INDEX = torch.tensor([[2, 0, 1], [1, 2, 0]])


# Arithmetic


@case([0.2, 0.45, 0.8])
def elementary(x):
    names = "sin cos tan asin acos atan sinc sinh cosh tanh asinh atanh exp exp2 expm1 log log2 log10 log1p"
    return rows(*(getattr(x, name)() for name in names.split()), (x + 1).acosh(), -x)


@case([0.2, 0.45, 0.8])
def roots_and_special_functions(x):
    names = "sqrt rsqrt reciprocal erf erfc erfinv"
    # torch's trigamma is a truncated series, good to only nine digits for small arguments.
    return rows(*(getattr(x, name)() for name in names.split()), (x + 20).lgamma(), (x + 20).digamma())


@case(KINKS)
def steps(x):
    rounded = x.floor(), x.ceil(), x.trunc(), x.round(), x.round(decimals=1), x.sign(), x.sgn()
    return x * rows(
        *rounded, x.div(2, rounding_mode="floor"), x.div(2, rounding_mode="trunc"), x % 2, x.fmod(2)
    )


@case((2, 3), (3,))
def binary(x, y):
    basic = x + y, x.add(y, alpha=0.3), x - 2, x.sub(y, alpha=2), 1.5 - x, x * y, x * 0.1, x / y, x / 3
    fused = x.lerp(y, 0.2), x.lerp(y, y), x.addcmul(x, y, value=0.5), x.addcdiv(x, y)
    return rows(*basic, *fused, x.atan2(y), x.hypot(y), x.logaddexp(y), x * INDEX, x + (INDEX > 0))


@case([0.0, 0.5, 2.0], [0.3, 1.0, 1.5])
def powers(x, y):
    return rows(x**2, (-x) ** 3, x**0, x**1, y**-1, y**0.5, x**2.5, 2**x, y ** (x + 1), x.square())


@case(KINKS, KINKS[:6] + KINKS[:5:-1])
def kinks_of_arithmetic(x, y):
    scalars = x.clamp(-1, 1), x.clamp(min=0), x.clamp(max=0.5), x.clamp_min(0), x.clamp_max(1), x.clamp(1, -1)
    tensors = x.clamp(y, y + 1), x.clamp(min=y), x.clamp(max=y), x.maximum(y), x.minimum(y)
    return rows(x.abs(), *scalars, *tensors) + 0.5


@case((2, 3), (3,))
def selection(x, y):
    broken = x + torch.tensor([INF, -INF, float("nan")]).where(INDEX > 0, 0)
    return rows(
        x.where(x > 0, y), x.masked_fill(x < 0, 2), x.masked_fill(x < 0, y[0]), broken.nan_to_num(1, 2, 3)
    )


# Activations


# At zero, torch's double backward of prelu takes the other side from its own backward.
@case(KINKS, [0.25], reference=lambda x, slope: x.where(x > 0, slope * x) + 0.5)
def prelu(x, slope):
    return F.prelu(x, slope) + 0.5


@case(KINKS)
def kinked_activations(x):
    rectifiers = F.relu(x), F.leaky_relu(x, 0.2), F.relu6(x), F.threshold(x, 0.5, -1)
    return (
        rows(*rectifiers, F.hardtanh(x), F.hardshrink(x), F.softshrink(x), F.hardswish(x), F.rrelu(x)) + 0.5
    )


@case(KINKS, reference=lambda x: F.hardtanh(x, -3, 3) / 6 + 0.5)
def hardsigmoid(x):
    return F.hardsigmoid(x)


@case(KINKS)
def smooth_activations(x):
    exponential = (
        F.elu(x, 0.7),
        F.selu(x),
        F.celu(x, 2.0),
        F.softplus(x),
        F.softplus(x, 2, 4),
        F.logsigmoid(x),
    )
    gated = F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.mish(x)
    return rows(*exponential, *gated, x.sigmoid(), F.softsign(x), F.tanhshrink(x)), F.glu(x)


@case((3, 4))
def softmaxes(x):
    masked = x + torch.tensor([[0], [-INF], [0]])
    return rows(x.softmax(0), x.log_softmax(-1), F.softmin(x, 1), aten._safe_softmax(masked, -1))


@case((2, 3, 4, 4))
def random_activations(x):
    dropped = F.dropout(x, 0.3), F.dropout2d(x, 0.5), F.alpha_dropout(x, 0.2, True)
    fused = torch.native_dropout(x, 0.4, True)[0], F.rrelu(x, training=True), F.rrelu_(x * 1, training=True)
    return rows(
        *dropped,
        *fused,
        x * torch.empty_like(x).normal_(),
        x + x.clone().uniform_(),
        x * x.sigmoid().bernoulli(),
    )


# Shapes


@case((2, 3, 4))
def views(x):
    reshaped = (
        x.view(6, 4),
        x.mT.reshape(-1),
        x[None].squeeze(),
        aten.alias(x),
        aten._reshape_alias(x, [24], [1]),
    )
    moved = (
        x.permute(2, 0, 1),
        x[0].t(),
        x[:, :1].expand(2, 2, 5, 4),
        x.diagonal(1, -1, 1),
        x.unfold(-1, 2, 2),
    )
    return flat(*reshaped, *moved, x[:, -1], x[..., 1::2], x[:, -2:9], x[:, 2:1], x.unfold(1, 2, 1))


@case((2, 5))
def splitting_and_joining(x):
    parts = (
        *x.split(2, -1),
        *x.split([1, 4], 1),
        *x.unsafe_chunk(2),
        *x.unsafe_split_with_sizes([1, 1]),
        *x.unbind(1),
    )
    return flat(*parts), torch.cat([x, torch.empty(0), torch.ones(2, 1)], -1), torch.stack([x, -x], -1)


@case((4, 2, 4))
def rearranging(x):
    repeated = x.repeat(2, 1, 1, 2), x.repeat_interleave(torch.tensor([2, 1]), 1)
    shuffled = F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x[None], 2)
    return flat(*repeated, *shuffled, x.flip(0, -1), x.roll(1), x.roll((1, -1), (0, 2)), x.tril(1), x.triu())


@case((2, 3))
def copies(x):
    filled = torch.zeros_like(x).fill_(x[0, 1]), torch.empty_like(x).copy_(x[0]), x.to(torch.complex128).real
    return flat(*filled, x.as_strided((2, 2), (1, 2), 1), x[0].as_strided((2, 2), (1, 2)))


@case((2, 3))
def writes(x):
    y = x * 2
    y[:, 0] = x[:, 1].exp()
    y.data[0].mul_(3)
    return y


# Products and distances


@case((3, 4), (4, 3), (3,))
def products(a, b, v):
    batched = a[None] @ b[None], torch.baddbmm(v, a[None], b[None], beta=0.5), a.expand(2, 3, 4).mT @ a
    added = torch.addmm(v, a, b), torch.addmm(v, a, b, beta=0, alpha=2), torch.addmv(v, a, a[0])
    return flat(a @ b, b @ v, v @ v, *batched, *added, torch.einsum("ij,jk,k->i", a, b, v))


@case((2, 3), (2, 4), (5, 3, 4), (5,))
def bilinear(a, b, weight, bias):
    return F.bilinear(a, b, weight, bias)


@case((2, 3, 4), (5, 4), reference=NUMERICAL)
def distances(x, y):
    by_product = torch.cdist(x, y, compute_mode="use_mm_for_euclid_dist")
    return flat(*(torch.cdist(x, y, p) for p in (1, 2, 3)), by_product, F.pdist(y), F.pdist(y, INF))


# Reductions


@case((2, 3, 4))
def sums(x):
    totals = (
        x.sum(),
        x.sum((0, -1)),
        x.mean(),
        x.mean(1, True),
        x[0, 0].prod(),
        x[0].prod(0),
        x.logsumexp((0, 1)),
    )
    return flat(*totals, x.cumsum(1), x[0].cumprod(0), x[0].logcumsumexp(0), x[0, 0, 0].sum(0))


@case((3, 4))
def moments(x):
    pairs = *torch.var_mean(x, 0), *torch.std_mean(x, 1, keepdim=True)
    return flat(x.var(), x.var(1, unbiased=False), x.std(0), x.std(correction=2), *pairs)


@case((3, 4))
def norms(x):
    orders = [torch.linalg.vector_norm(x, p, 1) for p in (0, 1, 2, 3, 0.5, -1, INF, -INF)]
    return flat(*orders, x.norm(), aten.norm(x, 2, [0]), F.normalize(x), F.cosine_similarity(x, x.exp()))


@case(TIES)
def extremes_at_ties(x):
    shared = x.amax(1), x.amin((0, 1)), x.max(), x.min(), x.median(), x.norm(1, 1)
    chosen = (
        x.max(1),
        x.min(0, True),
        x.median(1),
        x.mode(1),
        x.kthvalue(2),
        x.topk(2),
        x.cummax(1),
        x.cummin(0),
    )
    return flat(
        *shared, *(pair[0] for pair in (*chosen, x.sort(), x.sort(dim=0, stable=True, descending=True)))
    )


# Norm layers


@case((3, 4, 2, 2), (4,), (4,))
def channel_norms(x, weight, bias):
    def running():
        return torch.full_like(bias, 0.3), torch.full_like(bias, 1.5)

    batch = F.batch_norm(x, *running(), weight, bias, True), F.batch_norm(x, *running(), weight, None, False)
    return rows(*batch, F.instance_norm(x, weight=weight, bias=bias), F.group_norm(x, 2, weight, bias))


@case((3, 4, 2), (4, 2), (4, 2))
def feature_norms(x, weight, bias):
    layer = F.layer_norm(x, (4, 2), weight, bias), F.layer_norm(x, (2,))
    return rows(*layer, F.rms_norm(x, (4, 2), weight), F.local_response_norm(x, 2))


@case((3, 4), (3, 1), reference=lambda v, g: v * g / v.norm(dim=1, keepdim=True))
def weight_norm(v, g):
    return torch._weight_norm(v, g, 0)


# Padding, convolution and pooling


@case((1, 3, 3, 4))
def padding(x):
    amounts = (x[0], (2, 1)), (x, (1, -1, 0, 2)), (x, (1, 0, 0, 1, 2, 1))
    padded = [F.pad(each, amount, mode) for each, amount in amounts for mode in ("reflect", "replicate")]
    return flat(*padded, F.pad(x, (1, -1, 2, 0), value=0.5), F.pad(x, (1, 2, 0, 1), "circular"))


@case((2, 4, 9), (4, 2, 3), (4,))
def convolution_1d(x, weight, bias):
    grouped = F.conv1d(x, weight, bias, 2, 1, 2, 2), F.conv1d(x, weight[:, :1], None, 1, "same", 1, 4)
    transposed = (
        F.conv_transpose1d(x, weight, bias, 2, 1, 1, 2),
        F.conv_transpose1d(x, weight, None, 1, 3, 1, 1, 2),
    )
    return flat(*grouped, *transposed, F.conv1d(x[:, :2], weight, bias, 4))


@case((2, 2, 6, 7), (2, 2, 3, 2), (2,))
def convolution_2d(x, weight, bias):
    plain = F.conv2d(x, weight, bias, (2, 1), (1, 0), (1, 2)), F.conv2d(x[0], weight, None, (3, 2))
    return flat(
        *plain, F.conv2d(x, weight, None, 2, 2), F.conv_transpose2d(x, weight, bias, 2, (1, 0), (0, 1))
    )


@case((1, 2, 3, 4, 4), (2, 2, 2, 1, 2))
def convolution_3d(x, weight):
    return flat(
        F.conv3d(x, weight, None, (1, 2, 2), (1, 0, 1)), F.conv_transpose3d(x, weight, None, (2, 1, 1))
    )


@case((2, 2, 4, 5))
def unfold_and_fold(x):
    options = {"kernel_size": (2, 2), "dilation": (1, 2), "padding": (1, 0), "stride": (2, 1)}
    columns = F.unfold(x, **options)
    return columns, F.fold(columns.sin(), (4, 5), **options)


@case((1, 2, 5, 6))
def max_pooling(x):
    x = x + (x.round() - x).detach()
    fixed = (
        F.max_pool1d(x[0], 2),
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.max_pool3d(x, 2, 1, 0, (1, 2, 2)),
    )
    adaptive = F.adaptive_max_pool2d(x, (2, 4)), F.adaptive_max_pool3d(x, (1, 2, 3))
    fractional = F.fractional_max_pool2d(x, 2, (3, 3)), F.fractional_max_pool3d(x, 1, (1, 2, 3))
    return flat(*fixed, *adaptive, *fractional)


@case((1, 2, 5, 6))
def average_pooling(x):
    edges = (
        F.avg_pool2d(x, 3, 2, 1, True),
        F.avg_pool2d(x, (3, 2), 2, 1, True, False),
        F.avg_pool1d(x[0], 2, 3),
    )
    adaptive = (
        F.adaptive_avg_pool2d(x, (3, 2)),
        F.adaptive_avg_pool3d(x, (1, 7, 4)),
        F.adaptive_avg_pool2d(x, 1),
    )
    return flat(*edges, *adaptive, F.avg_pool3d(x, 2, divisor_override=3), F.lp_pool2d(x, 2, 2))


# Resizing and sampling


@case((1, 2, 3, 5))
def nearest_resizing(x):
    calls = (x[0], {"size": 13}), (x, {"scale_factor": (2, 0.7)}), (x[None], {"size": (3, 2, 10)})
    return flat(
        *(F.interpolate(y, mode=m, **size) for y, size in calls for m in ("nearest", "nearest-exact"))
    )


@case((1, 2, 4, 5))
def smooth_resizing(x):
    calls = (x[0], "linear"), (x, "bilinear"), (x, "bicubic"), (x[None], "trilinear")
    scaled = [F.interpolate(y, scale_factor=1.7, mode=mode) for y, mode in calls]
    aligned = [F.interpolate(x, (7, 3), mode=mode, align_corners=True) for mode in ("bilinear", "bicubic")]
    return flat(*scaled, *aligned)


@case((1, 2, 9, 4))
def antialiased_resizing(x):
    return flat(*(F.interpolate(x, (4, 6), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")))


@case((2, 2, 3, 4), (2, 2, 3, 2), reference=NUMERICAL)
def grid_sample_2d(x, grid):
    options = ("bilinear", "zeros", False), ("bilinear", "reflection", True), ("nearest", "border", False)
    return rows(*(F.grid_sample(x, grid, *each) for each in (*options, ("bicubic", "reflection", False))))


@case((1, 2, 3, 2, 4), (1, 3, 4), reference=NUMERICAL)
def affine_grid_3d(x, theta):
    sampled = F.grid_sample(x, F.affine_grid(theta, (1, 2, 2, 3, 2), False), "bilinear", "border", False)
    return sampled, F.affine_grid(theta[:, :2, :3], (1, 1, 3, 2), True)


# Attention and sequences


def _attend(q, k, v, bias):
    hidden_row = torch.tensor([[True, False, True, True], [False] * 4, [True] * 4])
    options = {"is_causal": True}, {"attn_mask": hidden_row}, {"attn_mask": bias.detach(), "scale": 0.3}
    return rows(*(F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **each) for each in options))


def _attend_by_math(*inputs):
    with sdpa_kernel(SDPBackend.MATH):
        return _attend(*inputs)


@case((1, 4, 3, 2), (1, 2, 4, 2), (1, 2, 4, 2), (3, 4), reference=_attend_by_math)
def fused_attention(q, k, v, bias):
    return _attend(q, k, v, bias)


@case((1, 2, 3, 2), (3, 3))
def math_attention(x, bias):
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), bias, dropout_p=0.3)


@case((3, 4, 2))
def packing(x):
    packed = pack_padded_sequence(x, [2, 4, 1], batch_first=True, enforce_sorted=False)
    return packed.data, pad_packed_sequence(packed)[0], pack_padded_sequence(x, [3, 2, 2, 1]).data


# Fourier transforms


@case((4, 6))
def fourier_transforms(x):
    fft = torch.fft
    z = torch.complex(x, x.flip(0))
    spectra = fft.fft(x), fft.rfft2(x, norm="ortho"), fft.ifft2(z), fft.fft(z, dim=0, norm="forward")
    return flat(*map(torch.view_as_real, spectra), fft.irfft2(z[:, :4]), fft.irfft(z, 7))


@case((1, 16))
def stft(x):
    window = torch.hann_window(8, dtype=x.dtype)
    return torch.stft(x, 8, 4, window=window, return_complex=True).abs()


@case((3, 2))
def complex_numbers(x):
    z = torch.view_as_complex(x.sin()) * torch.polar(x[:, 0].exp(), x[:, 1])
    return rows(
        z.abs(), z.angle(), z.conj().imag * 1, (z * z.conj().exp()).real, z.conj_physical().sgn().imag
    )


# Indexing


@case((3, 3, 4))
def reading(x):
    advanced = x[INDEX], x[:, INDEX, -1], x[INDEX, :, INDEX - 2], x[x > 0], x[:, x[0] > 0]
    along = x.index_select(1, INDEX[0]), x[0].gather(1, INDEX), x.masked_select(x[0] > 0)
    return flat(*advanced, *along, aten._unsafe_index(x, [None, INDEX]))


@case((3, 4))
def writing(x):
    y, z = x.clone(), x.clone()
    y[x > 0] = 0.5
    y[:, x[0] < 0] = x[1, 1]
    z[x < 0] = x[x < 0].exp()
    added = x.index_put((INDEX,), x[0], accumulate=True), x.scatter_add(0, INDEX, x[:2, :3].sin())
    scattered = (
        x.scatter(1, INDEX, x[:2, :3].sin()),
        x.scatter(1, INDEX, 2.0),
        x.masked_scatter(x > 0, x.exp()),
    )
    return rows(y, z, *added, *scattered, aten._index_put_impl_(x.clone(), [INDEX[0]], x.sin()))


@case((4, 2))
def embedding(weight):
    return rows(F.embedding(INDEX, weight), F.embedding(INDEX, weight, padding_idx=1))


@case((4, 2), (6,), reference=NUMERICAL)
def embedding_bags(weight, scale):
    words, offsets = INDEX.flatten(), torch.tensor([0, 2, 2, 5])
    bags = [F.embedding_bag(words, weight, offsets, mode=mode, padding_idx=3) for mode in ("mean", "max")]
    weighted = F.embedding_bag(words, weight, offsets, mode="sum", per_sample_weights=scale)
    frozen = F.embedding_bag(words, torch.ones_like(weight), offsets, mode="sum", per_sample_weights=scale)
    return rows(*bags, weighted, frozen)


# Custom functions


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.detach() * x.data**2

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


@case((3,))
def detach_inside_a_function(x):
    return Cube.apply(x)


# Decompositions


@case((3, 4))
def decomposed(x):
    losses = F.mse_loss(x, x.sin()), F.smooth_l1_loss(x, x.cos()), F.cross_entropy(x, INDEX[0])
    indexed = (
        x.index_add(0, INDEX[0], x.sin()),
        x.index_fill(1, INDEX[0, :1], 2.0),
        x.index_copy(0, INDEX[0], x.exp()),
    )
    others = (
        x.sigmoid().logit(),
        x[0].diag_embed(),
        x.trace(),
        x.rot90(),
        x[0].outer(x[1]),
        x.renorm(2, 0, 1.0),
    )
    return flat(
        *losses, *indexed, *others, x.clone().xlogy_(x.exp()), x.nansum(), torch.linalg.cross(x.T, x.T.exp())
    )
