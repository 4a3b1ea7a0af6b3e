"""Give a plain value a one-node graph that hands out a gradient on `backward()`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from purepen._torch import private
from purepen._torch.arrays import SMALL
from purepen._untraced import untraced

Pull = Callable[[Tensor | None, bool], list[Tensor | None]]
"""From the value's cotangent (None for one), the sources' gradients. The flag: it will be called again."""


def attach(value: Tensor, originals: Sequence[Tensor], pull: Pull, idle: Sequence[bool]) -> Tensor:
    """`idle` originals get no edge in the graph, only a `.grad` of zeros."""
    linked = [original for original, is_idle in zip(originals, idle, strict=True) if not is_idle]
    return PurepenGradient.apply((value, pull, originals, idle), *linked)


def stored(gradients: list[Tensor | None]) -> Pull:
    """The pull of a scalar whose gradients are already known."""

    def pull(cotangent: Tensor | None, again: bool) -> list[Tensor | None]:
        scaled = list(gradients) if again else gradients
        if cotangent is None or (cotangent.is_cpu and cotangent.item() == 1):
            return scaled
        small = []
        for index, gradient in enumerate(scaled):
            if gradient is not None and gradient.numel() < SMALL and gradient.device == cotangent.device:
                small.append(index)
            elif gradient is not None:  # one at a time, so that each old one is freed
                scaled[index] = gradient * cotangent.to(gradient.device)
        if small:
            products = private.multiply_all([scaled[index] for index in small], cotangent)
            for index, product in zip(small, products, strict=True):
                scaled[index] = product
        return scaled

    return pull


class PurepenGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Any, *linked: Tensor) -> Tensor:
        value, *ctx.parts = parts
        return value.detach()

    @staticmethod
    @untraced
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.parts is None:
            raise RuntimeError(
                "This penalty's gradient was released by an earlier backward(). Add your losses and call "
                "backward() once, or call purepen again."
            )
        pull, originals, idle = ctx.parts
        again = private.keeps_graph()
        if not again:
            ctx.parts = None
        with torch.no_grad():
            found = pull(cotangent.detach(), again)
        found += [None] * (len(originals) - len(found))
        gradients = []
        for original, gradient, is_idle in zip(originals, found, idle, strict=True):
            if not is_idle:
                gradients.append(torch.zeros_like(original) if gradient is None else gradient)
            elif original.grad is None:
                original.grad = torch.zeros_like(original)
        if torch.is_grad_enabled():
            return None, *final(gradients, cotangent, *originals)
        return None, *gradients


def final(gradients: Sequence[Tensor], *causes: Tensor) -> Sequence[Tensor]:
    """`gradients`, which raise if differentiated with respect to anything behind `causes`."""
    return PurepenFinal.apply(len(gradients), *gradients, *causes)


class PurepenFinal(torch.autograd.Function):
    """`once_differentiable` will not do: it has no edge to the parameters, so `autograd.grad` skips it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.clone() for tensor in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> None:
        raise RuntimeError(
            "A penalty's gradient is stored without a graph, so it cannot be differentiated again. For "
            'unrolled GANs, nest torch.func.grad around the call, with backend="torch".'
        )
