"""Which calls take the Triton kernels for attention's second derivative, and how those are launched."""

import functools
import importlib.util
import math
import os
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._core.errors import warn
from purepen._torch import arrays as xp
from purepen._torch.rules.attention.blocks import Blocks
from purepen._torch.settings import NO_CHANGE, allows_tf32


class Variant(NamedTuple):
    """What is compiled into the kernels. Lengths and masks are not. Heads are padded to the `width`."""

    dtype: torch.dtype
    width: int

    @property
    def constants(self) -> dict[str, int | str]:
        tile, step, warps, stages = _TILES[self.dtype][self.width]
        sizes = {"WIDTH": self.width, "TILE": tile, "STEP": step, "num_warps": warps, "num_stages": stages}
        precision = "tf32" if self.dtype == torch.float32 else "ieee"
        return {"PRECISION": precision, "enable_fp_fusion": True, **sizes}


# A program's rows, the columns of one step, warps and stages. The tiles fit the shared memory of sm_80,
# sm_86 and sm_90. In bfloat16 at 128, four warps are 3.7 times as fast on an H100 as eight, which spill less.
_IN_HALF = {32: (64, 64, 4, 2), 64: (64, 32, 4, 3), 128: (64, 32, 4, 2)}
_TILES = {
    torch.bfloat16: _IN_HALF,
    torch.float16: _IN_HALF | {128: (32, 32, 8, 2)},  # its rescaling takes more registers
    torch.float32: {32: (64, 32, 4, 2), 64: (64, 16, 4, 2), 128: (32, 16, 8, 1)},
}
VARIANTS = [Variant(dtype, width) for dtype, widths in _TILES.items() for width in widths]
_verdicts: dict[tuple[torch.device, Variant], bool] = {}


def second(
    blocks: Blocks, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Tensor
) -> list[Tensor]:
    """`blocks.second`, by the kernels where they can."""
    variant = _variant_for(q, v) if _has_triton(q.device) else None
    is_padding = mask is None or mask.shape[-2] == 1 or mask.stride(-2) == 0
    learns_mask = len(rest) > 4
    if variant and is_padding and not (learns_mask or blocks.dropout_p) and _is_trusted(q.device, variant):
        return launch(variant, blocks, q, k, v, mask, *rest)
    return blocks.second(q, k, v, mask, *rest)


def launch(
    variant: Variant, blocks: Blocks, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Tensor
) -> list[Tensor]:
    from purepen._torch.rules.attention import triton_kernels as kernels

    (*batch, queries, _), keys, constants = q.shape, k.shape[-2], variant.constants
    operands = [_dense(tensor, batch, variant.width) for tensor in (q, k, v, *rest)]
    by_q, by_k, by_v, by_g = results = list(map(torch.empty_like, operands[:4]))
    sums = q.new_empty((*batch, kernels.SUMS.value, queries), dtype=torch.float32)
    shared = *operands, _bias(mask, q, keys), sums
    numbers = float(blocks.scale), queries, keys, blocks.reach if blocks.is_causal else keys
    # One axis, since CUDA's other two are limited to 65,535.
    of_rows, of_keys = ((math.prod(batch) * math.ceil(n / int(constants["TILE"])),) for n in (queries, keys))
    with torch.cuda.device(q.device) if q.is_cuda else NO_CHANGE:
        kernels.row_sums[of_rows](*shared, *numbers, **constants)
        kernels.by_rows[of_rows](*shared, by_q, by_g, *numbers, **constants)
        kernels.by_keys[of_keys](*shared, by_k, by_v, *numbers, **constants)
    pairs = zip(results, (q, k, v, rest[0]), strict=True)
    return [result[..., : like.shape[-1]].sum_to_size(like.shape) for result, like in pairs]


def _dense(tensor: Tensor, batch: list[int], width: int) -> Tensor:
    if tensor.shape[-1] < width:
        tensor = F.pad(tensor, (0, width - tensor.shape[-1]))
    return tensor.expand(*batch, -1, -1).contiguous()


def _bias(mask: Tensor | None, q: Tensor, keys: int) -> Tensor:
    bias = q.new_zeros((*q.shape[:-2], keys), dtype=torch.float32)
    if mask is None:
        return bias
    row = mask[..., 0, :]
    return bias.masked_fill_(~row, -math.inf) if row.dtype == torch.bool else bias.copy_(row)


def _has_triton(device: torch.device) -> bool:
    is_interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return (device.type == "cuda" or is_interpreted) and _is_installed()


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def _variant_for(q: Tensor, v: Tensor) -> Variant | None:
    if q.dtype == torch.float32 and not allows_tf32():  # without tensor cores, the blocks are faster
        return None
    narrow, wide = sorted((q.shape[-1], v.shape[-1]))
    variant = Variant(q.dtype, 1 << (wide - 1).bit_length())
    return variant if narrow >= 32 and variant in VARIANTS else None


def _is_trusted(device: torch.device, variant: Variant) -> bool:
    if (device, variant) not in _verdicts and not xp.is_capturing(device):  # where no number can be read
        try:
            fault = _disagreement(device, variant)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            fault = f"could not be built ({repr(error)[:200]})"
        _verdicts[device, variant] = fault is None
        if fault:
            warn(
                f"The Triton kernel for attention's second derivative {fault}, for {variant.dtype} heads of "
                f"up to {variant.width} on {device}. Slower code takes its place, with the same result."
            )
    return _verdicts.get((device, variant), False)


def _disagreement(device: torch.device, variant: Variant) -> str | None:
    """On lengths that end within a second tile, with both sorts of mask, and a first row that sees no key."""
    generator, tile = torch.Generator("cpu").manual_seed(0), int(variant.constants["TILE"])
    queries, keys = tile + 7, tile + 3
    q, k, v, *rest = (
        torch.randn(2, length, variant.width, generator=generator, device="cpu").to(device, variant.dtype)
        for length in (queries, keys, keys, queries, queries, keys, keys)
    )
    operands = q, k, v, (torch.arange(keys, device=device) % 5 > 0)[None, None], *rest
    blocks = Blocks(variant.width**-0.5, is_causal=True, dropout_p=0.0)
    pairs = zip(launch(variant, blocks, *operands), blocks.second(*operands), strict=True)
    error = torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).max().item()
    return None if error <= 2e-2 else f"differs from the blocks by {error:.0e}"
