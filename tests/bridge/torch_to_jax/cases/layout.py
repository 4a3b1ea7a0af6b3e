"""Shapes and indexing."""

import torch
from torch.nn import functional as F

from tests.bridge.torch_to_jax.cases.common import INDEX, NUMERICAL, aten, case, flat, rows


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


@case((3,), (4,))
def scattered_reductions(x, source):
    options = ("sum", True), ("mean", False), ("mean", True), ("amax", False), ("amin", True)
    targets = torch.tensor([0, 2, 0, 0])
    reduced = [x.scatter_reduce(0, targets, source, how, include_self=own) for how, own in options]
    return rows(*reduced, x.slice_scatter(source[:2], 0, step=2))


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
