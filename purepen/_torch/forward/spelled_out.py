"""Ops in terms of simpler ones. Where a rule spells an op out already, this only reads its arguments."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Argument, autocasts, widen
from purepen._torch.compat import private
from purepen._torch.rules.common import autocast_to_float32, batched
from purepen._torch.rules.rewrites import elementwise, losses, norms, sampling, segments
from purepen._torch.settings import autocast_off


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Autocast does not lower it, and on a GPU gives it the widest dtype of its operands."""
    if autocasts(weight) and len({t.dtype for t in (input1, input2, weight, bias) if t is not None}) > 1:
        input1, input2, weight = map(widen, (input1, input2, weight))
    with autocast_off(weight.device):
        result = torch.einsum("...oj,...j->...o", torch.einsum("...i,oij->...oj", input1, weight), input2)
    return result if bias is None else result + bias


def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
    inplace: bool = False,
) -> Tensor:
    if not training:
        return F.leaky_relu(input, (lower + upper) / 2, inplace)
    slope = torch.where(input > 0, 1, torch.empty_like(input).uniform_(lower, upper, generator=generator))
    return input.mul_(slope) if inplace else input * slope


def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    input = input if input.is_cpu else autocast_to_float32(input)
    return norms.renorm(input, p, dim, maxnorm).to(input.dtype)


def _out_of_place(op: Function, input: Tensor, inplace: bool = False) -> Tensor:
    """An in-place op, done on a copy. On a view its node is hidden in another, where no rule finds it."""
    return input.copy_(op(input.clone())) if inplace else NotImplemented


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`vmap` runs the kernel of its gradient a sample at a time, with a warning."""
    if not batched(input):
        return _out_of_place(F.mish, input, inplace)
    result = elementwise.mish(input.clone() if inplace else input).to(input.dtype)
    return input.copy_(result) if inplace else result


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    if not private.in_forward_mode():
        return _out_of_place(F.hardsigmoid, input, inplace)
    result = (F.hardtanh(input.clone(), -3.0, 3.0) + 3) / 6
    return input.copy_(result) if inplace else result


def grid_sample(input: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Tensor:
    if mode not in sampling.MODES or padding_mode not in sampling.PADDINGS:
        return NotImplemented
    input = widen(input) if autocasts(input) and (input.is_cpu or input.dtype != grid.dtype) else input
    return sampling.by_indexing(input, grid, mode, padding_mode, align_corners)


def cdist(x1: Tensor, x2: Tensor, p: float, compute_mode: str) -> Tensor:
    """Distances in float32. Under `vmap`, autocast would lower the matrix product inside the native op."""
    x1, x2 = autocast_to_float32(x1), autocast_to_float32(x2)
    with autocast_off(x1.device):
        if private.in_forward_mode():
            return norms.cdist(x1, x2, p).to(x1.dtype)
        return torch.cdist(x1, x2, p, compute_mode)


def _margin_loss(loss: Function, x: Tensor, *args: Argument) -> Tensor:
    return loss(autocast_to_float32(x), *args)


def _ctc_loss(
    log_probs: Tensor, targets: Tensor, steps: Argument, lengths: Argument, *args: Argument
) -> Tensor:
    blank, reduction, zero_infinity = args
    batch = autocast_to_float32(log_probs).reshape(len(log_probs), -1, log_probs.shape[-1])
    found = losses.ctc(batch, targets, steps, lengths, blank, zero_infinity).reshape(log_probs.shape[1:-1])
    if losses.REDUCTIONS[reduction] == "mean":
        found = found / torch.as_tensor(lengths, device=found.device).clamp_min(1)
    return losses.reduced(found, reduction)


def _segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
    initial: float | None = None,
    **_: object,
) -> Tensor:
    return segments.segment_reduce(data, reduce, lengths, offsets, initial)


def _fake_quantize_per_channel(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, *args: Argument, **kwargs: Argument
) -> Tensor:
    return elementwise.fake_quantize(input, scale, zero_point, *args, **kwargs | {"axis": axis})


def _gather(*args: Argument, sparse_grad: bool = False, **kwargs: Argument) -> Tensor:
    return torch.gather(*args, **kwargs) if sparse_grad else NotImplemented


def _embedding(weight: Tensor, indices: Tensor, padding: int, by_frequency: bool, is_sparse: bool) -> Tensor:
    return torch.embedding(weight, indices, padding, by_frequency) if is_sparse else NotImplemented


def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *args: Argument) -> Argument:
    by_frequency, mode, _, scales, has_last_offset, padding = args
    bounds = offsets if has_last_offset else F.pad(offsets, (0, 1), value=indices.shape[0])
    padding = -1 if padding is None else padding % weight.shape[0]
    rows = torch.embedding(weight, indices, padding, by_frequency)
    bags = segments.pooled(rows, indices == padding, bounds, segments.BAG_MODES[mode], scales)
    return bags.to(weight.dtype), None, None, None


def _as_functional_calls_it(
    count: int, replacement: Function, *args: Argument, **kwargs: Argument
) -> Argument:
    """`torch.nn.functional` passes all `count` arguments, in order. Any other call is left to torch."""
    return replacement(*args) if len(args) == count else NotImplemented


EAGER_ONLY: dict[Function, Function] = {
    private.multi_margin_loss: partial(_margin_loss, losses.multi_margin),
    private.multilabel_margin_loss: partial(_margin_loss, losses.multilabel_margin),
    private.soft_margin_loss: partial(_margin_loss, losses.soft_margin),
    torch.ctc_loss: partial(_as_functional_calls_it, 7, _ctc_loss),
    torch.embedding: partial(_as_functional_calls_it, 5, _embedding),
    torch.embedding_bag: partial(_as_functional_calls_it, 9, _embedding_bag),
    torch.segment_reduce: _segment_reduce,
    private.fake_quantize: elementwise.fake_quantize,
    private.fake_quantize_per_channel: _fake_quantize_per_channel,
    **dict.fromkeys([torch.gather, Tensor.gather], _gather),
}
"""The ops with sparse gradients, or with kernels that no transform or compiler can follow."""
