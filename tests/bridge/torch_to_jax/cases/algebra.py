"""Products, distances, reductions and Fourier transforms."""

import torch
from torch.nn import functional as F

from tests.bridge.torch_to_jax.cases.common import INF, NUMERICAL, TIES, aten, case, flat, rows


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


@case((3, 2))
def sparse_products(x):
    adjacency = torch.tensor([[0, 1, 2], [3, 0, 0]], dtype=x.dtype).to_sparse()
    return adjacency @ x, torch.sparse.mm(adjacency, x), torch.dist(x, x.sin(), 3)


@case((2, 2), (2,))
def factorisations(x, y):
    a, linalg = x + 3 * torch.eye(2), torch.linalg
    solved = linalg.solve(a, y), linalg.solve(a, y[None], left=False)
    return flat(*solved, a.inverse(), a.logdet(), (x / 4).matrix_exp(), linalg.matrix_norm(a, 2))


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
