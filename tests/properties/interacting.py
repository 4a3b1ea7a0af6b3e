"""Layers that keep the shape but mix samples, for which the merged pass of `critic_loss` would be wrong.

Most are made of the very ops that the merge accepts along other axes.
"""

import math

import torch
from torch.nn import functional as F

from tests.properties.layers import layer, names_of, of_rank
from tests.properties.modules import Call


def minibatch_deviation(x):
    return x * (x.var(0, correction=0) + 0.1).sqrt().mean()


def centred(x):
    return x - 0.5 * x.mean(0, keepdim=True)


def rotated(x):
    return torch.cat([x[1:], x[:1]])


def shifted_by_padding(x):
    return x + F.pad(x, [0, 0] * (x.ndim - 1) + [1, -1])


def gathered(x):
    backwards = torch.arange(len(x) - 1, -1, -1, device=x.device)
    return x.gather(0, backwards.view(-1, *[1] * (x.ndim - 1)).expand(x.shape))


def _square(x):
    """A matrix with a row and a column for each sample, so that no shape betrays a mix-up."""
    return torch.cat([x.flatten(1)[:, :1] * (column + 1) for column in range(len(x))], 1) / len(x)


def _added(x, one_a_sample):
    return x + one_a_sample.reshape(-1, *[1] * (x.ndim - 1))


def transposed(x):
    return _added(x, _square(x).transpose(0, 1)[:, 0])


def permuted(x):
    return _added(x, _square(x).permute(1, 0)[:, 0])


def summed_over_samples(x):
    return _added(x, _square(x).sum(-2))


def broadcast_across_samples(x):
    square = _square(x)
    return _added(x, (square + square[:, 0]).mean(1))


def used_as_weight(x):
    return _added(x, F.linear(x.flatten(1), x.flatten(1)).mean(1) / x[0].numel())


for _mix in (
    minibatch_deviation,
    centred,
    rotated,
    shifted_by_padding,
    gathered,
    transposed,
    permuted,
    summed_over_samples,
    broadcast_across_samples,
    used_as_weight,
):
    layer("interacting", keeps_shape=True, name=_mix.__name__)(lambda draw, shape, mix=_mix: Call(mix))


@layer("interacting", lambda shape: shape[0] * math.prod(shape[2:]) > 2, keeps_shape=True)
def batch_norm(draw, shape):
    return of_rank("BatchNorm", shape)(shape[1])


INTERACTING = names_of("interacting")
