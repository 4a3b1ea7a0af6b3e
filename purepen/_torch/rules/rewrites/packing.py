"""Packing and padding of sequences, whose kernels read memory that `torch.func` tensors do not have.

Lengths and batch sizes live on the host by torch's own contract, so reading them waits for no device.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.compat.features import find
from purepen._torch.rules.common import batched, builtin, transformed
from purepen._torch.rules.rule import Rule


def host_counts(counts: Tensor) -> list[int] | None:
    """Lengths or batch sizes as integers, or `None` unless they are as a packed sequence needs them."""
    if counts.ndim != 1 or not counts.is_cpu or counts.dtype != torch.int64:
        return None
    values = [int(count) for count in counts.unbind()]
    return values if values and values[-1] > 0 and all(a >= b for a, b in pairwise(values)) else None


def _conjugate(counts: list[int]) -> list[int]:
    """The batch size at each step from the length of each sequence, or the reverse."""
    return [sum(count > index for count in counts) for index in range(counts[0])]


def pack_padded_sequence(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    counts = host_counts(lengths) if transformed(input, lengths) and input.ndim >= 2 else None
    if counts is None:
        return NotImplemented
    steps = input.unbind(1 if batch_first else 0)
    if counts[0] > len(steps) or len(counts) != len(steps[0]):
        return NotImplemented
    sizes = _conjugate(counts)
    data = torch.cat([step[:size] for step, size in zip(steps, sizes, strict=False)])
    return data, torch.tensor(sizes, device="cpu")


def _padded(rows: Tensor, before: int, after: int, value: float) -> Tensor:
    return F.pad(rows, (0, 0) * (rows.ndim - 1) + (before, after), value=value)


def pad_packed_sequence(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    sizes = host_counts(batch_sizes) if transformed(data, batch_sizes) else None
    if sizes is None or 0 < total_length < len(sizes):
        return NotImplemented
    steps = [_padded(step, 0, sizes[0] - len(step), padding_value) for step in data.split(sizes)]
    padded = _padded(torch.stack(steps), 0, max(total_length - len(sizes), 0), padding_value)
    return padded.transpose(0, 1) if batch_first else padded, torch.tensor(_conjugate(sizes), device="cpu")


def pad_sequence(
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    if not batched(*sequences) or padding_side not in ("left", "right"):
        return NotImplemented
    longest = max(len(sequence) for sequence in sequences)
    padded = []
    for sequence in sequences:
        gap = longest - len(sequence)
        before = gap if padding_side == "left" else 0
        padded.append(_padded(sequence, before, gap - before, padding_value))
    return torch.stack(padded, 0 if batch_first else 1)


RULES = [
    Rule([find("_pack_padded_sequence")], builtin(pack_padded_sequence), "vmap"),
    Rule([find("_pad_packed_sequence")], builtin(pad_packed_sequence), "vmap"),
    Rule([find("_C._nn.pad_sequence")], builtin(pad_sequence), "vmap"),
]
