"""Moving elements about."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._bridge.jax_to_torch.translations.table import Ints, Out, along, translates

Padding = Sequence[tuple[int, int, int]]
"""The padding before, after, and between the elements of each axis. The first two may be negative."""


@translates("iota", takes_integers=True)
def iota(out: Out, *, dimension: int, **_: object) -> Tensor:
    return along(out, dimension).to(out.dtype).expand(out.shape)


@translates("broadcast_in_dim", takes_integers=True)
def broadcast_in_dim(out: Out, x: Tensor, *, broadcast_dimensions: Ints, **_: object) -> Tensor:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(out.shape))]).expand(out.shape)


@translates("reshape", takes_integers=True)
def reshape(out: Out, x: Tensor, *, dimensions: Ints | None, **_: object) -> Tensor:
    return (x if dimensions is None else x.permute(tuple(dimensions))).reshape(out.shape)


@translates("squeeze", takes_integers=True)
def squeeze(out: Out, x: Tensor, **_: object) -> Tensor:
    return x.reshape(out.shape)


@translates("transpose", takes_integers=True)
def transpose(out: Out, x: Tensor, *, permutation: Ints) -> Tensor:
    return x.permute(tuple(permutation))


@translates("rev", takes_integers=True)
def rev(out: Out, x: Tensor, *, dimensions: Ints) -> Tensor:
    return x.flip(tuple(dimensions))


@translates("tile", takes_integers=True)
def tile(out: Out, x: Tensor, *, reps: Ints) -> Tensor:
    return x.tile(tuple(reps))


@translates("concatenate", takes_integers=True)
def concatenate(out: Out, *parts: Tensor, dimension: int) -> Tensor:
    return torch.cat(parts, dimension)


@translates("stack", takes_integers=True)
def stack(out: Out, *parts: Tensor, axis: int) -> Tensor:
    return torch.stack(parts, axis)


@translates("split", takes_integers=True)
def split(out: Out, x: Tensor, *, sizes: Ints, axis: int) -> Sequence[Tensor]:
    return x.split(list(map(int, sizes)), axis)


@translates("unstack", takes_integers=True)
def unstack(out: Out, x: Tensor, *, axis: int) -> Sequence[Tensor]:
    return x.unbind(axis)


@translates("slice", takes_integers=True)
def slice_(out: Out, x: Tensor, *, start_indices: Ints, limit_indices: Ints, strides: Ints | None) -> Tensor:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


@translates("pad")
def pad(out: Out, x: Tensor, value: Tensor, *, padding_config: Padding) -> Tensor:
    if not value.requires_grad:
        return padded(x, padding_config, value.item())
    return padded(x, padding_config, 0) + value * padded(torch.zeros_like(x), padding_config, 1)


def padded(x: Tensor, padding: Padding, value: float) -> Tensor:
    for axis, (before, after, between) in enumerate(padding):
        later = (0, 0) * (x.ndim - 1 - axis)
        if between and (size := x.shape[axis]):
            x = F.pad(x.unsqueeze(axis + 1), (*later, 0, between), value=value).flatten(axis, axis + 1)
            x = x.narrow(axis, 0, (size - 1) * (between + 1) + 1)
        if before or after:
            size = x.shape[axis] + before + after
            x = F.pad(x, (*later, max(before, 0), max(after, 0)), value=value)
            x = x.narrow(axis, max(-before, 0), size)
    return x
