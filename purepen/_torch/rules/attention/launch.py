"""The tiles of attention's Triton kernels, and their operands as the kernels take them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._torch.rules.attention.blocks import Blocks
from purepen._torch.settings import NO_CHANGE

# By the bytes of a number and the heads' width: for each of the three kernels, a program's rows, the columns
# of one step, warps and stages. `tangent` has the most rows, since it writes the sums that the others read.
ON_SM90 = {  # The fastest on an H100, but for float32 at 32. They take up to all of its shared memory.
    (2, 32): [(128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)],
    (2, 64): [(128, 64, 8, 3), (64, 64, 4, 2), (128, 64, 8, 3)],
    (2, 128): [(128, 64, 8, 2), (128, 32, 8, 3), (128, 64, 8, 2)],
    (4, 32): [(64, 64, 4, 1), (64, 32, 4, 1), (64, 32, 4, 2)],
    (4, 64): [(64, 64, 4, 1), (64, 32, 4, 1), (64, 32, 4, 2)],
    (4, 128): [(64, 16, 4, 1), (64, 32, 4, 1), (64, 32, 4, 1)],
}
ELSEWHERE = {  # Not timed. They fit 99 KiB, and give each warp 16 rows: with 8, an H100 was far slower.
    (2, 32): [(64, 32, 4, 3)] * 3,
    (2, 64): [(64, 32, 4, 2)] * 3,
    (2, 128): [(64, 32, 4, 2)] * 3,
    (4, 32): [(64, 32, 4, 2)] * 3,
    (4, 64): [(64, 16, 4, 2)] * 3,
    (4, 128): [(32, 16, 2, 1)] * 3,
}
LIFT = 6
"""The power of 2 by which float16's weights are multiplied, since they fall with the length."""


class Variant(NamedTuple):
    """What is compiled into the kernels. Lengths are not. Heads are padded to the `width`."""

    dtype: torch.dtype
    width: int
    is_causal: bool
    has_bias: bool


def launch(
    variant: Variant, blocks: Blocks, forward: Sequence[Tensor], q: Tensor, k: Tensor, v: Tensor,
    mask: Tensor | None, *rest: Tensor,
) -> list[Tensor]:  # fmt: skip
    """`blocks.second`, given the `forward` pass's output and the log of each row's sum, `lse`."""
    from purepen._torch.rules.attention import triton_kernels as kernels

    (*batch, queries, _), keys, likes = q.shape, k.shape[-2], (q, k, v, rest[0])
    if q.is_cuda and q.dtype == torch.float32:
        q, k = _as_tf32(q), _as_tf32(k)
    *operands, output = (_dense(t, batch, variant.width) for t in (q, k, v, *rest, forward[0].to(q.dtype)))
    lse, bias, gains = forward[1].expand(*batch, -1).contiguous(), None, None
    if mask is not None:
        lse, bias, gains = _with_bias(lse, mask[..., 0, :].expand(*batch, keys), blocks.scale)
    units = _into_range(operands, blocks.scale) if q.dtype == torch.float16 else []
    results = [torch.empty_like(t, dtype=torch.float32 if units else None) for t in operands[:4]]
    by_q, by_k, by_v, by_g = results
    sums = lse.new_empty(heads := math.prod(batch), 4, padded := math.ceil(queries / 128) * 128)
    numbers = float(blocks.scale), queries, keys, blocks.reach, padded, variant.width, variant.is_causal
    launches = (
        (kernels.tangent, queries, (output, lse, by_g), (LIFT if units else 0,)),
        (kernels.by_keys, keys, (by_k, by_v), ()),
        (kernels.by_queries, queries, (by_q,), ()),
    )
    table = ELSEWHERE if q.is_cuda and torch.cuda.get_device_capability(q.device)[0] != 9 else ON_SM90
    with torch.cuda.device(q.device) if q.is_cuda else NO_CHANGE:
        for (kernel, length, own, lift), (tile, step, warps, stages) in zip(
            launches, table[q.dtype.itemsize, variant.width], strict=True
        ):
            run = kernel[(heads * math.ceil(length / tile),)]  # CUDA's other two axes end at 65,535
            arguments = *operands, bias, gains, sums, *own, *numbers, tile, step, *lift
            run(*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=True)
    for result, unit in zip(results, units, strict=False):
        result.mul_(unit)
    return [r[..., : like.shape[-1]].sum_to_size(like.shape) for r, like in zip(results, likes, strict=True)]


def _dense(tensor: Tensor, batch: list[int], width: int) -> Tensor:
    if tensor.shape[-1] < width:
        tensor = F.pad(tensor, (0, width - tensor.shape[-1]))
    return tensor.expand(*batch, -1, -1).contiguous()


def _as_tf32(tensor: Tensor) -> Tensor:
    """Rounded to nearest. Triton truncates, which shrinks every logit, and `lse` is of the exact ones."""
    return (tensor.view(torch.int32) + 2**12).bitwise_and_(-(2**13)).view(torch.float32)


def _with_bias(lse: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """`lse` and a bias, both less the bias's peak, and each head's factor for its logits.

    A vast bias on all keys rounds away the logits and the log of their sum, and leaves equal weights.
    """
    bias = (mask.float().log() if mask.dtype == torch.bool else mask.float()).contiguous()
    peak = bias.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    bias, is_flat = (bias - peak).clamp_(min=-(2.0**100)), peak < -(2.0**24)
    lse = torch.where(is_flat, bias.logsumexp(-1, keepdim=True), lse - peak)
    # A row that sees no key has any `lse`, even minus infinity, and its bias alone gives weights of zero.
    return lse.nan_to_num(math.nan, neginf=0.0), bias, torch.full_like(peak, scale).masked_fill_(is_flat, 0)


def _into_range(operands: list[Tensor], scale: float) -> list[Tensor]:
    """Scale each head's `g` and tangents by powers of two, and return the results' factors that undo it.

    By the rows' norms, `T` and `g vᵀ` are then at most 16, and `g tvᵀ` at most 256. So no matrix that the
    kernels round to float16 exceeds `640 * 2**LIFT`, and a typical entry is near `P * 2**LIFT`.
    """
    norms = torch.stack([torch.linalg.vector_norm(t, dim=-1, dtype=torch.float32).amax(-1) for t in operands])
    q, k, v, g, tq, tk, tv = norms[..., None, None]
    # The clamps keep the scaled operands themselves in range.
    q, k, v = torch.stack([q * abs(scale), k * abs(scale), v]).clamp(min=2**-10)
    bounds = torch.stack([g * v, torch.maximum(tq * k + tk * q, tv / v.clamp(max=2**11))])
    of_g, of_t = (4 - bounds.log2().ceil()).clamp(max=60).exp2()
    for at, factor in enumerate((of_g, of_t, of_t, of_t), 3):
        operands[at] = torch.mul(operands[at], factor, out=torch.empty_like(operands[at]))
    return [*[2.0**-LIFT / (of_g * of_t)] * 3, 1 / of_t]
