"""Which calls take the Triton kernels for attention's second derivative, and the check at their first use."""

import functools
import importlib.util
import os

import torch
from torch import Tensor

from purepen._core.errors import warn
from purepen._torch import arrays as xp
from purepen._torch.rules.attention.blocks import Blocks
from purepen._torch.rules.attention.launch import Variant, launch
from purepen._torch.settings import allows_tf32

_verdicts: dict[tuple[torch.device, Variant], bool] = {}


def variant_for(blocks: Blocks, q: Tensor, v: Tensor, mask: Tensor | None) -> Variant | None:
    """The kernels that cover a call whose mask is not learnt, if any do."""
    if not _has_triton(q.device) or blocks.dropout_p or not (q.numel() and v.numel()):
        return None
    narrow, wide = sorted((q.shape[-1], v.shape[-1]))
    is_padding = mask is None or mask.shape[-2] == 1 or mask.stride(-2) == 0
    # Without tensor cores, the blocks are faster.
    has_cores = q.dtype in xp.HALF or (q.dtype == torch.float32 and allows_tf32())
    if not (is_padding and has_cores and narrow >= 32 and wide <= 128):
        return None
    width = next(width for width in (32, 64, 128) if wide <= width)
    return Variant(q.dtype, width, blocks.is_causal, has_bias=mask is not None)


def _has_triton(device: torch.device) -> bool:
    if device.type == "cuda":
        is_able = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        is_able = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return is_able and _is_installed()


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def is_trusted(device: torch.device, variant: Variant) -> bool:
    """Whether the kernels agreed with the blocks. Some tiles compile, and are wrong by a few percent."""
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
    """How the kernel differs from the blocks, on lengths that outlast a pipeline and end within a tile."""
    generator, queries, keys = torch.Generator("cpu").manual_seed(0), 263, 259
    q, k, v, *rest = (
        torch.randn(2, length, variant.width, generator=generator, dtype=torch.float32, device="cpu")
        .to(device, variant.dtype)
        for length in (queries, keys, keys, queries, queries, keys, keys)
    )  # fmt: skip
    mask = (torch.arange(keys, device=device) % 5 > 0)[None, None] if variant.has_bias else None
    blocks = Blocks(variant.width**-0.5, variant.is_causal, dropout_p=0.0, reach=keys - queries)
    found = launch(variant, blocks, blocks.output_and_lse(q, k, v, mask), q, k, v, mask, *rest)
    pairs = zip(found, blocks.second(q, k, v, mask, *rest), strict=True)
    error = torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).max().item()
    return None if error <= 2e-2 else f"differs from the blocks by {error:.0e}"
