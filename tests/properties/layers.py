"""Strategies for single layers. Each takes `draw` and the input's shape, batch axis included.

Hypothesis starts from each strategy's first choice, so that is an interesting one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.nn import functional as F

from tests.properties.activations import IN_PLACE, PIECEWISE, SMOOTH
from tests.properties.modules import Attention, Call, Encoder, Warp


class Layer(NamedTuple):
    family: str
    build: Callable[..., nn.Module]
    fits: Callable[[tuple[int, ...]], bool]
    keeps_shape: bool


LAYERS: dict[str, Layer] = {}


def layer(family, fits=lambda shape: True, *, keeps_shape=False, name=None):
    def register(build):
        LAYERS[name or build.__name__] = Layer(family, build, fits, keeps_shape)
        return build

    return register


def pick(draw, *choices):
    return draw(st.sampled_from(choices))


def spatial(shape):
    return len(shape) > 2


def may_grow(shape):
    return spatial(shape) and math.prod(shape[1:]) <= 150


def has_few_positions(shape):
    return spatial(shape) and math.prod(shape[2:]) <= 40


def of_rank(name, shape):
    return getattr(nn, f"{name}{max(len(shape) - 2, 1)}d")


def divisor(draw, number):
    return pick(draw, *(n for n in range(1, number + 1) if number % n == 0))


def mixer(draw, shape):
    """A layer with weights that keeps the shape, and whose output may be overwritten."""
    if spatial(shape) and pick(draw, True, False):
        return of_rank("Conv", shape)(shape[1], shape[1], pick(draw, 1, 2, 3), padding="same")
    return nn.Linear(shape[-1], shape[-1])


@layer("linear")
def linear(draw, shape):
    return nn.Linear(shape[-1], pick(draw, 4, 1, 3, 5), bias=pick(draw, True, False))


@layer("linear", spatial)
def convolution(draw, shape):
    groups, dilation = divisor(draw, shape[1]), pick(draw, 1, 1, 2)
    kernel = [pick(draw, 3, 1, 2, 4) for _ in shape[2:]]
    stride = [pick(draw, 2, 1, 3) for _ in shape[2:]]
    padding = [
        max(pick(draw, 1, 0, 2), (dilation * (taps - 1) + 2 - size) // 2)
        for taps, size in zip(kernel, shape[2:], strict=True)
    ]
    channels = groups * pick(draw, 2, 1, 3)
    return of_rank("Conv", shape)(
        shape[1], channels, kernel, stride, padding, dilation, groups, bias=pick(draw, True, False)
    )


@layer("linear", spatial)
def same_convolution(draw, shape):
    kernel, mode = pick(draw, 2, 3, 4), pick(draw, "zeros", "replicate")
    return of_rank("Conv", shape)(
        shape[1], 3, kernel, padding="same", dilation=pick(draw, 1, 2), padding_mode=mode
    )


@layer("linear", may_grow)
def transposed_convolution(draw, shape):
    groups, kernel = divisor(draw, shape[1]), pick(draw, 3, 1, 2)
    stride, dilation = pick(draw, 2, 1), pick(draw, 1, 2)
    padding, extra = pick(draw, dilation * (kernel - 1) // 2, 0), pick(draw, stride - 1, 0)
    return of_rank("ConvTranspose", shape)(
        shape[1], groups * pick(draw, 1, 2), kernel, stride, padding, extra, groups, dilation=dilation
    )


def _window(draw, shape):
    """A kernel, a stride, a padding and `ceil_mode`."""
    kernel = [min(size, pick(draw, 3, 2, 1)) for size in shape[2:]]
    stride = [pick(draw, 2, 1, 3) for _ in kernel]
    return kernel, stride, [pick(draw, taps // 2, 0) for taps in kernel], pick(draw, True, False)


@layer("pooling", spatial)
def average_pool(draw, shape):
    return of_rank("AvgPool", shape)(*_window(draw, shape), count_include_pad=pick(draw, False, True))


@layer("pooling", spatial)
def max_pool(draw, shape):
    *window, ceil_mode = _window(draw, shape)
    return of_rank("MaxPool", shape)(*window, ceil_mode=ceil_mode)


@layer("pooling", spatial)
def torch_max_pool(draw, shape):
    return Call(getattr(torch, f"max_pool{len(shape) - 2}d"), *_window(draw, shape)[:2])


@layer("pooling", spatial)
def adaptive_average_pool(draw, shape):
    return of_rank("AdaptiveAvgPool", shape)([pick(draw, 2, 1, 3) for _ in shape[2:]])


@layer("pooling", spatial)
def adaptive_max_pool(draw, shape):
    return of_rank("AdaptiveMaxPool", shape)([pick(draw, 2, 1, 3) for _ in shape[2:]])


@layer("pooling", may_grow)
def pad(draw, shape):
    amounts = [min(size - 1, pick(draw, first, 0, 2)) for size in reversed(shape[2:]) for first in (1, 2)]
    return Call(F.pad, amounts, pick(draw, "reflect", "replicate", "circular", "constant"))


@layer("pooling", may_grow)
def resize(draw, shape):
    smooth = {3: ["linear"], 4: ["bilinear", "bicubic"], 5: ["trilinear"]}[len(shape)]
    mode = pick(draw, *smooth, "nearest", "nearest-exact", "area")
    corners = pick(draw, False, True) if mode in smooth else None
    return nn.Upsample(tuple(pick(draw, 5, 2, 3) for _ in shape[2:]), mode=mode, align_corners=corners)


@layer("pooling", lambda shape: len(shape) in (4, 5))
def grid_sample(draw, shape):
    return Warp(pick(draw, "bilinear", "nearest"), pick(draw, "zeros", "border", "reflection"))


@layer("pooling", spatial)
def reduction(draw, shape):
    return Call(pick(draw, torch.mean, torch.sum), pick(draw, -1, 1, tuple(range(2, len(shape)))))


@layer("pooling", spatial)
def transpose(draw, shape):
    return Call(Tensor.transpose, 1, -1)


# A norm over fewer than three numbers is a constant or a sign, whose derivatives are rounding error.
@layer("norm", lambda shape: math.prod(shape[1:]) > 2, keeps_shape=True)
def group_norm(draw, shape):
    groups = divisor(draw, shape[1])
    groups = groups if math.prod(shape[1:]) > 2 * groups else 1
    return nn.GroupNorm(groups, shape[1], pick(draw, 1e-5, 0.1), affine=pick(draw, True, False))


@layer("norm", lambda shape: math.prod(shape[1:]) > 2, keeps_shape=True)
def layer_norm(draw, shape):
    covered = pick(draw, *(shape[n:] for n in range(1, len(shape)) if math.prod(shape[n:]) > 2))
    return nn.LayerNorm(covered, elementwise_affine=pick(draw, True, False), bias=pick(draw, True, False))


@layer("norm", lambda shape: math.prod(shape[2:]) > 2, keeps_shape=True)
def instance_norm(draw, shape):
    return of_rank("InstanceNorm", shape)(shape[1], affine=pick(draw, True, False))


@layer("norm", keeps_shape=True)
def rms_norm(draw, shape):
    return nn.RMSNorm(shape[1:], eps=0.01)


@layer("norm", keeps_shape=True)
def frozen_batch_norm(draw, shape):
    return of_rank("BatchNorm", shape)(shape[1]).eval()


@layer("attention", has_few_positions, keeps_shape=True)
def attention(draw, shape):
    return Attention(shape[1], pick(draw, "mask", "causal", None), pick(draw, None, 0.4))


@layer("attention", has_few_positions, keeps_shape=True)
def encoder(draw, shape):
    return Encoder(shape[1], norm_first=pick(draw, True, False))


@layer("piecewise", keeps_shape=True)
def prelu(draw, shape):
    return nn.PReLU(pick(draw, shape[1], 1))


@layer("stateful", keeps_shape=True)
def dropout(draw, shape):
    return nn.Dropout(0.3)


@layer("stateful", has_few_positions, keeps_shape=True)
def attention_with_dropout(draw, shape):
    return Attention(shape[1], pick(draw, "causal", "mask", None), None, dropout=0.3)


@layer("stateful", keeps_shape=True)
def spectral_norm(draw, shape):
    return nn.utils.parametrizations.spectral_norm(mixer(draw, shape))


def _register_activations():
    for family, table in (("piecewise", PIECEWISE), ("smooth", SMOOTH)):
        for name, make in table.items():
            layer(family, keeps_shape=True, name=name)(lambda draw, shape, make=make: make())
    for name, make in IN_PLACE.items():
        layer("in place", keeps_shape=True, name=name)(
            lambda draw, shape, make=make: nn.Sequential(mixer(draw, shape), make())
        )


_register_activations()


def names_of(*families):
    return tuple(name for name, entry in LAYERS.items() if entry.family in families)
