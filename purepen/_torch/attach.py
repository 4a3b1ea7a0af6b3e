"""Give a plain value a one-node graph that hands out a gradient on `backward()`."""

import itertools
from collections.abc import Sequence, Set
from typing import Protocol

import torch
from torch import Tensor

from purepen._core.untraced import untraced
from purepen._torch.arrays import SMALL, Argument, Context
from purepen._torch.compat import private


class Pullback(Protocol):
    def __call__(self, cotangent: Tensor | None, /, *, again: bool) -> list[Tensor | None]:
        """From the value's cotangent (None for one), the leaves' gradients. It may be called `again`."""


def attach(value: Tensor, originals: Sequence[Tensor], pullback: Pullback, idle: Sequence[bool]) -> Tensor:
    """`idle` originals get no edge in the graph, only a `.grad` of zeros."""
    linked = [original for original, is_idle in zip(originals, idle, strict=True) if not is_idle]
    return private.apply(PurepenGradient, (value, pullback, originals, idle), *linked)


def stored(gradients: list[Tensor | None]) -> Pullback:
    """The pullback of a scalar whose gradients are already known."""

    def pullback(cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
        scaled = list(gradients) if again else gradients
        if cotangent is None or (cotangent.is_cpu and cotangent.item() == 1):
            return scaled
        small = []
        for index, gradient in enumerate(scaled):
            if (
                gradient is not None
                and gradient.numel() < SMALL
                and gradient.device == cotangent.device
                and not gradient.is_sparse
            ):
                small.append(index)
            elif gradient is not None:  # one at a time, so that each old one is freed
                scaled[index] = gradient * cotangent.to(gradient.device)
        if small:
            products = private.multiply_all([scaled[index] for index in small], cotangent)
            for index, product in zip(small, products, strict=True):
                scaled[index] = product
        return scaled

    return pullback


def sparse(
    pullback: Pullback, originals: Sequence[Tensor], weights: Set[int], *, is_native: bool
) -> Pullback:
    """With sparse gradients for `weights`, by id. Where it `is_native`, a dense one is so for a reason."""

    def with_sparse(cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
        found = []
        for original, gradient in itertools.zip_longest(originals, pullback(cotangent, again=again)):
            if id(original) in weights and (gradient is None or not (is_native or gradient.is_sparse)):
                gradient = (torch.zeros_like(original) if gradient is None else gradient).to_sparse(1)
            found.append(gradient)
        return found

    return with_sparse


def tied(value: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """Inside a transform: `value`, such that `backward()` gives all `tensors` a gradient, if only zeros."""
    if "Grad" in private.transforms() or not torch.is_grad_enabled():
        return value
    trainable = [tensor for tensor in tensors if torch.func.debug_unwrap(tensor).requires_grad]
    return sum((tensor.flatten()[:0].sum().to(value) for tensor in trainable), value)


class PurepenGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, parts: Argument, *linked: Tensor) -> Tensor:
        value, *ctx.parts = parts
        return value.detach()

    @staticmethod
    @untraced
    def backward(ctx: Context, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.parts is None:
            raise RuntimeError(
                "This penalty's gradient was released by an earlier backward(). Add your losses and call "
                "backward() once, or call purepen again."
            )
        pullback, originals, idle = ctx.parts
        again = private.keeps_graph()
        if not again:
            ctx.parts = None
        with torch.no_grad():
            found = pullback(cotangent.detach(), again=again)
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
    def setup_context(ctx: Context, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Context, *cotangents: Tensor) -> None:
        raise RuntimeError(
            "A penalty's gradient is stored without a graph, so it cannot be differentiated again. For "
            'unrolled GANs, nest torch.func.grad around the call, with backend="torch".'
        )
