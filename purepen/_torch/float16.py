"""The scaling that `purepen._core.float16` describes, in torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from purepen._core.evaluation import Output
from purepen._core.float16 import COTANGENT_NORM, FACTOR, REACH, WINDOW
from purepen._core.trees import inexact_in, with_inexact
from purepen._torch import arrays as xp
from purepen._torch.compat import private


class Scaled(NamedTuple):
    """Wide `leaves` equal to `origins * ratio`. Their cotangent enters the graph with norm `norm`."""

    leaves: list[Tensor]
    origins: list[Tensor]
    ratio: Tensor | float
    norm: Tensor | float


def inner_scale(
    outputs: Sequence[Tensor], weights: Sequence[Tensor], x: Sequence[Tensor | GradientEdge]
) -> Tensor:
    """The factor for a pass from the scores to the input, from a trial pass."""
    pairs = [
        (output, weight) for output, weight in zip(outputs, weights, strict=True) if output.requires_grad
    ]
    found = []
    if pairs and x:
        tracked, starts = zip(*pairs, strict=True)
        found = [g for g in private.gradients(tracked, x, starts, keep=True, record=False) if g is not None]
    if not found:
        return outputs[0].new_ones((), dtype=torch.float32)
    size = torch.stack([g.abs().amax().float() for g in found]).amax().nan_to_num(torch.inf).log2().round()
    return (size.clamp(*WINDOW) - size).clamp(*FACTOR).exp2()


def cut_output(cuts: list[Scaled], output: Output, scale: Tensor) -> Output:
    origins = inexact_in(xp, output)
    leaves = [xp.widen(array.detach()).requires_grad_() for array in origins]
    cuts.append(Scaled(leaves, origins, 1.0, scale))
    return with_inexact(xp, output, leaves)


def cut_gradients(cuts: list[Scaled], scaled: list[Tensor], scale: Tensor) -> list[Tensor]:
    leaves = [(xp.widen(g.detach()) / scale).requires_grad_() for g in scaled]
    cuts.append(Scaled(leaves, scaled, 1 / scale, 2.0**COTANGENT_NORM))
    return leaves


def pull(
    value: Tensor, cotangent: Tensor, cuts: list[Scaled], parameters: list[Tensor]
) -> list[Tensor | None]:
    """The parameters' gradients, by a pass for each cut: a loss and a penalty may differ beyond float16."""
    leaves = [leaf for cut in cuts for leaf in cut.leaves]
    found = private.gradients([value], [*leaves, *parameters], [cotangent], keep=True, record=False)
    total: list[Tensor | None] = list(found[len(leaves) :])
    arriving = iter(found)
    for cut in cuts:
        arrived = [(origin, next(arriving)) for origin in cut.origins]
        pairs = [
            (origin, given * cut.ratio)
            for origin, given in arrived
            if given is not None and origin.requires_grad
        ]
        if not pairs:
            continue
        norm = torch.stack([torch.linalg.vector_norm(given) for _, given in pairs]).amax()
        factor = (cut.norm / norm).log2().round().clamp(*REACH).exp2()
        starts = [(given * factor).to(origin.dtype) for origin, given in pairs]
        scaled = private.gradients(
            [origin for origin, _ in pairs], parameters, starts, keep=True, record=False
        )
        for index, gradient in enumerate(scaled):
            if gradient is not None:
                share, old = xp.widen(gradient) / factor, total[index]
                total[index] = share if old is None else old + share
    return total
