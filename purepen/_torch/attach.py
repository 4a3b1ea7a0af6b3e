"""Give a plain value a one-node graph that hands out a gradient on `backward()`."""

import itertools
from collections.abc import Sequence, Set
from typing import Protocol

import torch
from torch import Tensor

from purepen._core.trees import Hole, Packed
from purepen._core.untraced import untraced
from purepen._torch import arrays as xp
from purepen._torch.arrays import SMALL, Argument, Arguments, Context
from purepen._torch.compat import private
from purepen._torch.settings import NO_CHANGE


class Pullback(Protocol):
    def __call__(self, cotangent: Tensor | None, /, *, again: bool) -> list[Tensor | None]:
        """The leaves' gradients for the value's cotangent (None for one). `again` allows another call."""


def attach(value: Tensor, originals: Sequence[Tensor], pullback: Pullback, linked: Sequence[bool]) -> Tensor:
    """The value with its node. Only `linked` originals get an edge, so that the others' hooks stay silent."""
    linked = linked if any(linked) else [True] * len(originals)
    return _attached((value, pullback, linked), *itertools.compress(originals, linked))


class Stored:
    """The pullback of a scalar whose gradients are already known."""

    def __init__(self, gradients: list[Tensor | None]) -> None:
        self.gradients = gradients

    def __call__(self, cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
        scaled = list(self.gradients) if again else self.gradients
        if cotangent is None or (cotangent.is_cpu and cotangent.item() == 1):
            return [g if g is None else g.clone() for g in scaled] if again else scaled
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


def may_have_gradients(pullback: Pullback, count: int) -> list[bool]:
    """Whether each of the first `count` leaves may get a gradient."""
    if not isinstance(pullback, Stored):
        return [True] * count
    return [g is not None for g in pullback.gradients] + [False] * (count - len(pullback.gradients))


def owning_memory(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The backward of a sum gives its operands one tensor, and a `.grad` is changed in place."""
    addresses = xp.addresses([gradient for gradient in gradients if gradient is not None])
    if len(set(addresses)) == len(addresses):
        return list(gradients)
    taken, found = set(), []
    for gradient in gradients:
        at = None if gradient is None else xp.address(gradient)
        found.append(gradient.clone() if gradient is not None and at in taken else gradient)
        taken.add(at)
    return found


def with_zeros(pullback: Pullback, originals: Sequence[Tensor], chosen: Sequence[bool]) -> Pullback:
    """A pullback that gives the `chosen` originals zeros in place of None."""

    def filled(cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
        every = itertools.zip_longest(originals, chosen, pullback(cotangent, again=again))
        return [torch.zeros_like(own) if g is None and is_chosen else g for own, is_chosen, g in every]

    return filled


def sparse(
    pullback: Pullback, originals: Sequence[Tensor], weights: Set[Tensor], *, is_native: bool
) -> Pullback:
    """A pullback that gives `weights` sparse gradients. If it `is_native`, a dense one has its reason."""

    def with_sparse(cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
        found = []
        for original, gradient in itertools.zip_longest(originals, pullback(cotangent, again=again)):
            if original in weights and gradient is not None and not (is_native or gradient.is_sparse):
                gradient = gradient.to_sparse(1)
            found.append(gradient)
        return found

    return with_sparse


class PurepenGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, parts: Argument, *linked: Tensor) -> Tensor:
        value, pullback, is_linked = parts
        ctx.parts = pullback, is_linked, linked
        return value.detach()

    @staticmethod
    @untraced
    def backward(ctx: Context, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.parts is None:
            raise RuntimeError(
                "This penalty's gradient was released by an earlier backward(). Add your losses and call "
                "backward() once, or call purepen again."
            )
        pullback, is_linked, linked = ctx.parts
        again = private.keeps_graph()
        with torch.no_grad() if (records := torch.is_grad_enabled()) else NO_CHANGE:
            found = list(itertools.compress(pullback(cotangent.detach(), again=again), is_linked))
            gradients = owning_memory(found) + [None] * (len(linked) - len(found))
        if not again:
            ctx.parts = None
        if records:
            present = [n for n, g in enumerate(gradients) if g is not None]
            gradients = refusing(FINAL, gradients, present, [cotangent, *linked])
        return None, *gradients


_attached = private.eager_apply(PurepenGradient)


FINAL = (
    "A penalty's gradient is stored without a graph, so it cannot be differentiated again. For unrolled "
    'GANs, nest torch.func.grad around the call, with backend="torch".'
)
_ONLY_LOGGED = (
    "This tensor came back in a purepen call's aux, and the call keeps no graph, so backward() cannot pass "
    "through it. Detach it if it is only logged. To train on it, add its term to the loss that you pass; or "
    "run the network yourself, and take its gradient with purepen.autograd.grad."
)


def refusing(
    message: str, values: Sequence[Argument], places: Sequence[int], causes: Sequence[Tensor]
) -> list[Argument]:
    """The `values`. Those at `places` raise the `message` if differentiated by anything behind `causes`."""
    final = PurepenFinal.apply(message, len(places), *[values[n] for n in places], *causes)
    at = dict(zip(places, final, strict=True))
    return [at.get(n, value) for n, value in enumerate(values)]


def without_graph(aux: Packed, value: Tensor) -> Packed:
    """`aux`, in which each tensor that had a graph raises in a backward pass. `torch.func` keeps its own."""
    is_transformed = private.in_transform() or private.in_forward_mode()
    arrays = list(aux.arrays) if is_transformed else [array.detach() for array in aux.arrays]
    holes = enumerate(aux.skeleton.holes())
    spent = [n for n, hole in holes if hole is Hole.TRACKED and not arrays[n].requires_grad]
    if spent and torch.is_grad_enabled():
        # Through `value` it has an edge to the parameters, without which `autograd.grad` would skip it.
        cause = value if value.requires_grad or is_transformed else value.detach().requires_grad_()
        arrays = refusing(_ONLY_LOGGED, arrays, spent, [cause])
    return Packed(arrays, aux.skeleton)


class PurepenFinal(torch.autograd.Function):
    """Returns the first `count` tensors. Its backward raises the `message`.

    `once_differentiable` will not do: it has no edge to the parameters, so `autograd.grad` skips it.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def setup_context(ctx: Context, inputs: Arguments, output: object) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Context, *cotangents: Tensor) -> None:
        raise RuntimeError(ctx.message)
