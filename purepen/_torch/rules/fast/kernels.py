"""The three first-order kernels of a layer that is linear in its input and in its weight."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument
from purepen._torch.rules.layout import layout_of

aten = torch.ops.aten


class Kernels(Protocol):
    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def input_gradient(self, g: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Reads only the shape and layout of `x`."""

    def adjoint(self, g: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """The same, by ops that autograd can differentiate well."""

    def weight_gradient(self, g: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Reads only the shape and layout of `weight`."""

    def gradients(self, g: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Sequence[Tensor | None]:
        """Those of input, weight and bias that are wanted."""

    def bias_gradients(self, g: Tensor) -> Tensor:
        """One row for each of `g`'s."""


class Dense:
    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def input_gradient(self, g: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return g @ weight

    adjoint = input_gradient

    def weight_gradient(self, g: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return g.flatten(0, -2).T @ x.flatten(0, -2)

    def gradients(self, g: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Sequence[Tensor | None]:
        return (
            self.input_gradient(g, x, weight) if wanted[0] else None,
            self.weight_gradient(g, x, weight) if wanted[1] else None,
            self.bias_gradients(g).sum(0) if wanted[2] else None,
        )

    def bias_gradients(self, g: Tensor) -> Tensor:
        return g if g.ndim == 2 else g.flatten(1, -2).sum(1)


@dataclasses.dataclass(frozen=True)
class Convolution:
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(x, weight, bias, *vars(self).values())

    def input_gradient(self, g: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if self._has_narrow_input(g, x):
            return self._input_gradient_by_phase(g, x, weight)
        return self.gradients(g, x, weight, [True, False, False])[0]

    def adjoint(self, g: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """The input gradient as a convolution in its own right, whose derivatives are first-order kernels."""
        if self._has_narrow_input(g, x):
            return self._input_gradient_by_phase(g, x, weight)
        sizes = zip(
            x.shape[2:], g.shape[2:], weight.shape[2:], self.stride, self.padding, self.dilation, strict=True
        )
        unread = [
            0 if self.transposed else n - ((m - 1) * s - 2 * p + d * (k - 1) + 1)
            for n, m, k, s, p, d in sizes
        ]
        flipped = dataclasses.replace(self, transposed=not self.transposed, output_padding=unread)
        return flipped.forward(g, weight, None)[tuple(map(slice, (None, None, *x.shape[2:])))]

    def weight_gradient(self, g: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return self.gradients(g, x, weight, [False, True, False])[1]

    def bias_gradients(self, g: Tensor) -> Tensor:
        return g.sum(tuple(range(2, g.ndim)))

    def gradients(self, g: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Sequence[Argument]:
        found = aten.convolution_backward.default(g, x, weight, g.shape[1:2], *vars(self).values(), wanted)
        return [gradient if want else None for gradient, want in zip(found, wanted, strict=True)]

    def _has_narrow_input(self, g: Tensor, x: Tensor) -> bool:
        """CPU kernels fill their vector lanes with input channels, of which an image has one or three."""
        plain = not self.transposed and self.groups == 1 and max(self.dilation) == 1
        return plain and g.is_cpu and x.shape[1] <= 8 and max(self.stride) > 1 and not xp.is_small(g, 2**14)

    def _input_gradient_by_phase(self, g: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """Each phase of the stride as a channel of one unstrided convolution, interleaved afterwards."""
        axes, channels = len(self.stride), x.shape[1]
        taps = [math.ceil(size / step) for size, step in zip(weight.shape[2:], self.stride, strict=True)]
        extra = [
            tap * step - size for tap, step, size in zip(taps, self.stride, weight.shape[2:], strict=True)
        ]
        weight = F.pad(weight, [side for amount in reversed(extra) for side in (0, amount)])
        weight = weight.reshape(
            *weight.shape[:2], *(n for pair in zip(taps, self.stride, strict=True) for n in pair)
        )
        tap_axes = range(2, 2 + 2 * axes, 2)
        weight = weight.flip(tuple(tap_axes)).permute(1, *(axis + 1 for axis in tap_axes), 0, *tap_axes)
        ones, zeros = [1] * axes, [0] * axes
        phases = torch.convolution(
            g, weight.flatten(0, axes), None, ones, [tap - 1 for tap in taps], ones, False, zeros, 1
        )

        sizes = [size * step for size, step in zip(phases.shape[2:], self.stride, strict=True)]
        order = [axis for index in range(axes) for axis in (2 + axes + index, 2 + index)]
        phases = phases.unflatten(1, (channels, *self.stride))
        if layout_of(g) == torch.contiguous_format:
            padded = phases.permute(0, 1, *order).reshape(-1, channels, *sizes)
        else:
            padded = phases.permute(0, *order, 1).reshape(-1, *sizes, channels).movedim(-1, 1)
        crop = [
            (-pad, pad + size - full)
            for pad, size, full in zip(self.padding, x.shape[2:], sizes, strict=True)
        ]
        return F.pad(padded, [side for pair in reversed(crop) for side in pair])
