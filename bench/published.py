"""Workloads shaped like published discriminators, written from their papers' descriptions."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

CLASSES = 10


class Scaled(nn.Module):
    """A convolution whose weight is scaled at run time, and whose bias is added afterwards."""

    def __init__(
        self, inputs: int, outputs: int, size: int, *, groups: int = 1, act: bool = True, stride: int = 1
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs // groups, size, size))
        self.bias = nn.Parameter(torch.zeros(outputs)) if act else None
        self.groups, self.stride = groups, stride

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight * self.weight[0].numel() ** -0.5
        x = F.conv2d(x, weight, None, self.stride, weight.shape[-1] // 2, groups=self.groups)
        return x if self.bias is None else F.leaky_relu(x + self.bias[:, None, None], 0.2) * 2**0.5


class Blur(nn.Module):
    taps: Tensor

    def __init__(self, stride: int = 1) -> None:
        super().__init__()
        taps = torch.tensor([1.0, 2.0, 1.0]) / 4
        self.register_buffer("taps", taps.outer(taps))
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.taps.expand(x.shape[1], 1, 3, 3), None, self.stride, 1, groups=x.shape[1])


class Sum(nn.Module):
    def __init__(self, first: nn.Module, second: nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x: Tensor) -> Tensor:
        return (self.first(x) + self.second(x)) * 0.5**0.5


class BatchSpread(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        spread = (x.unflatten(0, (4, -1)).var(0, correction=0) + 1e-8).sqrt().mean((1, 2, 3), keepdim=True)
        return torch.cat([x, spread.repeat(4, 1, *x.shape[2:])], 1)


class Projection(nn.Module):
    """Takes a label for each sample."""

    def __init__(self, body: nn.Module, width: int) -> None:
        super().__init__()
        self.body, self.head, self.classes = body, nn.Linear(width, 1), nn.Embedding(CLASSES, width)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        features = self.body(x).mean((2, 3))
        return self.head(features)[:, 0] + (features * self.classes(labels)).sum(1)


def stylegan2(w: int = 64, multiples: Sequence[int] = (1, 1, 1, 1)) -> nn.Module:
    """`multiples` has the width at each resolution, in units of `w`."""

    def block(a: int, b: int) -> nn.Module:
        main = nn.Sequential(Scaled(a, a, 3), Blur(), Scaled(a, b, 3, stride=2))
        return Sum(main, nn.Sequential(Blur(2), Scaled(a, b, 1, act=False)))

    widths = [w * multiple for multiple in multiples]
    w = widths[-1]
    tail = [BatchSpread(), Scaled(w + 1, w, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(w, 1)]
    return nn.Sequential(Scaled(3, widths[0], 1), *map(block, widths, widths[1:]), *tail)


def r3gan(w: int = 64) -> nn.Module:
    def block() -> nn.Module:
        grouped = Scaled(2 * w, 2 * w, 3, groups=max(1, w // 8))
        return Sum(nn.Identity(), nn.Sequential(Scaled(w, 2 * w, 1), grouped, Scaled(2 * w, w, 1, act=False)))

    stages = [layer for _ in range(3) for layer in (block(), Blur(2))]
    return Projection(nn.Sequential(Scaled(3, w, 1, act=False), *stages), w)


def sngan(w: int = 64) -> nn.Module:
    def conv(inputs: int) -> nn.Module:
        return spectral_norm(nn.Conv2d(inputs, w, 3, 1, 1))

    def block() -> nn.Module:
        return Sum(nn.Identity(), nn.Sequential(conv(w), nn.ReLU(inplace=True), conv(w)))

    stages = [layer for _ in range(3) for layer in (block(), nn.ReLU(), nn.AvgPool2d(2))]
    return Projection(nn.Sequential(conv(3), *stages), w)


def periods(w: int = 128) -> nn.Module:
    """A vocoder's critic: the waveform folded by a period, and one score a patch."""
    pairs = itertools.pairwise([1, w // 4, w, 2 * w, 2 * w])
    convs = [weight_norm(nn.Conv2d(a, b, (5, 1), (3, 1), (2, 0))) for a, b in pairs]
    body = [layer for conv in convs for layer in (conv, nn.LeakyReLU(0.1))]
    return nn.Sequential(nn.Unflatten(2, (-1, 3)), *body, weight_norm(nn.Conv2d(2 * w, 1, (3, 1))))


def patch_bn(w: int = 32) -> nn.Module:
    """An image tokeniser's critic."""
    layers = [nn.Conv2d(3, w, 4, 2, 1), nn.LeakyReLU(0.2, True)]
    for a in (w, 2 * w):
        layers += [nn.Conv2d(a, 2 * a, 4, 2, 1, bias=False), nn.BatchNorm2d(2 * a), nn.LeakyReLU(0.2, True)]
    return nn.Sequential(*layers, nn.Conv2d(4 * w, 1, 3, 1, 1))


PUBLISHED: dict[str, tuple[Callable[..., nn.Module], tuple[int, ...]]] = {
    "stylegan2": (stylegan2, (16, 3, 32, 32)),
    "r3gan": (r3gan, (16, 3, 32, 32)),
    "sngan": (sngan, (16, 3, 32, 32)),
    "periods": (periods, (8, 1, 8190)),
    "patch_bn": (patch_bn, (8, 3, 128, 128)),
}
THIN: dict[str, tuple[Callable[..., nn.Module], tuple[int, ...]]] = {
    f"thin-{name}": (functools.partial(make, 4), (4, 1, 729) if name == "periods" else (4, 3, 16, 16))
    for name, (make, _) in PUBLISHED.items()
}
"""The same layers on almost no data, so that a step's time is the host's. That is what bounds a GPU."""
