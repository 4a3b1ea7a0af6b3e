"""Critics at the sizes that people train on one GPU, written from their papers' descriptions."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.critics import Block, Transformer, mlp, strided
from bench.published import Sum, patch_bn, periods, r3gan, stylegan2


def dcgan() -> nn.Module:
    body = strided(nn.Conv2d, [3, 64, 128, 256, 512], 4, 1)
    return nn.Sequential(*body, nn.Conv2d(512, 1, 4), nn.Flatten())


def audio() -> nn.Module:
    body = strided(nn.Conv1d, [80, 256, 256, 256], 5, 0)
    return nn.Sequential(*body, nn.Conv1d(256, 1, 5, 2), nn.AdaptiveAvgPool1d(1), nn.Flatten())


def residual(w: int, *, stages: int, blocks: int, groups: int, act: Callable[[], nn.Module]) -> nn.Module:
    def block() -> nn.Module:
        layers = [m for _ in range(2) for m in (nn.GroupNorm(groups, w), act(), nn.Conv2d(w, w, 3, 1, 1))]
        return Sum(nn.Identity(), nn.Sequential(*layers))

    body = [m for _ in range(stages) for m in (*(block() for _ in range(blocks)), nn.AvgPool2d(2))]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(w, 1)
    return nn.Sequential(nn.Conv2d(3, w, 3, 1, 1), *body, *head)


class DiffusionBlock(Block):
    """A block with modulation, and with RMS-normed and rotated queries and keys."""

    def __init__(self, w: int, heads: int) -> None:
        super().__init__(w, heads, affine=False, gelu="tanh")
        self.modulation, self.qk_norm = nn.Parameter(torch.randn(6, w) * 0.1), nn.RMSNorm(w // heads, 1e-6)

    def forward(self, x: Tensor, *positions: Tensor) -> Tensor:
        m, (cos, sin) = self.modulation, positions
        q, k, v = self.project(self.norm(x) * (1 + m[0]) + m[1])
        q, k = (self.qk_norm(t.float()) for t in (q, k))
        q, k = ((t * cos + t.roll(t.shape[-1] // 2, -1) * sin).to(v.dtype) for t in (q, k))
        x = x + self.attend(q, k, v) * (1 + m[2])
        return x + self.mlp(self.mlp_norm(x) * (1 + m[3]) + m[4]) * (1 + m[5])


class DiffusionTransformer(Transformer):
    block = DiffusionBlock

    def positions(self, x: Tensor) -> tuple[Tensor, ...]:
        tokens, channels = (torch.arange(n, device=x.device) for n in (x.shape[1], self.head_size))
        angles = tokens[:, None] * 0.9**channels
        return angles.cos(), angles.sin()


class FullSize(NamedTuple):
    """A workload. `job` is one of `JOBS`, and `half` means bfloat16 autocast.

    `small` is the shape in a rehearsal, and for checking gradients where the hand-written step does not fit.
    """

    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    small: tuple[int, ...]
    job: str
    half: bool = True


_imitation = partial(mlp, 210, 1024, 512)
_sdf = partial(mlp, 3, *[256] * 8, act=partial(nn.Softplus, 100))
_resnet = partial(residual, 128, stages=4, blocks=1, groups=1, act=nn.ReLU)
_unet = partial(residual, 320, stages=3, blocks=2, groups=32, act=nn.SiLU)
_stylegan2 = partial(stylegan2, 64, (1, 2, 4, 8, 8, 8, 8))
_dit = partial(DiffusionTransformer, 64, 1024, 16, 8)
_video = partial(DiffusionTransformer, 64, 1536, 12, 2, checkpoints=True)

FULL_SIZE = {
    "full-dcgan": FullSize(dcgan, (64, 3, 64, 64), (2, 3, 64, 64), "WGAN-GP step", half=False),
    "full-r3gan": FullSize(partial(r3gan, 384), (64, 3, 32, 32), (2, 3, 8, 8), "step"),
    "full-dit": FullSize(_dit, (4, 1024, 64), (1, 8, 64), "R1"),
    "full-imitation": FullSize(_imitation, (4096, 210), (8, 210), "R1 step", half=False),
    "full-unet": FullSize(_unet, (16, 3, 64, 64), (2, 3, 8, 8), "R1 step"),
    "full-patchgan": FullSize(partial(patch_bn, 64), (16, 3, 256, 256), (2, 3, 32, 32), "R1 step"),
    "full-vit": FullSize(partial(Transformer, 64, 768, 12, 12), (32, 197, 64), (1, 8, 64), "R1 step"),
    "full-resnet": FullSize(_resnet, (64, 3, 32, 32), (2, 3, 16, 16), "WGAN-GP step", half=False),
    "full-audio": FullSize(audio, (16, 80, 800), (2, 80, 64), "WGAN-GP step", half=False),
    "full-vocoder": FullSize(partial(periods, 512), (16, 1, 8190), (2, 1, 729), "R1 step"),
    "full-sdf": FullSize(_sdf, (65536, 3), (8, 3), "eikonal", half=False),
    "full-dit-checkpoints": FullSize(partial(_dit, checkpoints=True), (4, 1024, 64), (1, 8, 64), "R1"),
    "full-video": FullSize(_video, (1, 32760, 64), (1, 260, 64), "R1"),
    "full-stylegan2": FullSize(_stylegan2, (16, 3, 256, 256), (4, 3, 16, 16), "R1"),
}
"""The most telling come first and the slowest last, since a run may be cut short."""
