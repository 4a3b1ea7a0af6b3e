"""Ops that rearrange pixels or sequences, by indexing and padding.

Lengths and batch sizes live on the host by torch's own contract, so reading them waits for no device.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._torch.arrays import Argument


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    def centres(count: int) -> Tensor:
        edge = (count - 1) / count if not align_corners or count == 1 else 1
        return torch.linspace(-edge, edge, count, dtype=theta.dtype, device=theta.device)

    coordinates = torch.meshgrid([centres(count) for count in size[2:]], indexing="ij")
    points = torch.stack([*reversed(coordinates), torch.ones_like(coordinates[0])], -1)
    return (points.flatten(0, -2) @ theta.mT).unflatten(1, tuple(size[2:]))


def per_axis(value: Argument, rank: int) -> Sequence[Argument]:
    return value if isinstance(value, Sequence) else (value,) * rank


def interpolate(input: Tensor, *, size: Argument, scale_factor: Argument, **rest: Argument) -> Tensor:
    """Mode `"nearest-exact"`: the native op resizes each axis's positions, and those are looked up."""
    if rest["mode"] != "nearest-exact":
        return NotImplemented
    sizes, factors = per_axis(size, input.ndim - 2), per_axis(scale_factor, input.ndim - 2)
    for axis, count, factor in zip(range(2, input.ndim), sizes, factors, strict=True):
        positions = torch.arange(input.shape[axis], device=input.device).view(1, 1, -1)
        dtype = torch.promote_types(input.dtype, torch.float32)
        input = input.index_select(
            axis, F.interpolate(positions.to(dtype), count, factor, **rest).flatten().long()
        )
    return input


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Sliding windows, as a copy where the native op gives a view."""
    windows = torch.arange(input.shape[dimension], device=input.device).unfold(0, size, step)
    axis = dimension % input.ndim
    return input.index_select(axis, windows.flatten()).unflatten(axis, windows.shape).movedim(axis + 1, -1)


def host_counts(counts: Tensor) -> list[int]:
    """`tolist` reads memory that a tensor of `torch.func` does not have."""
    return [int(count) for count in counts.unbind()]


def _conjugate(counts: list[int]) -> list[int]:
    """The batch size at each step from the length of each sequence, or the reverse."""
    return [sum(count > index for count in counts) for index in range(counts[0])]


def pack_padded_sequence(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    counts, steps = host_counts(lengths), input.unbind(1 if batch_first else 0)
    is_sorted = counts == sorted(counts, reverse=True)
    if not (is_sorted and len(counts) == len(steps[0]) and counts[-1] > 0 and counts[0] <= len(steps)):
        return NotImplemented  # for torch to refuse
    sizes = _conjugate(counts)
    data = torch.cat([step[:size] for step, size in zip(steps, sizes, strict=False)])
    return data, torch.tensor(sizes, device="cpu")


def _padded(rows: Tensor, length: int, value: float, side: str = "right") -> Tensor:
    gap = max(length - len(rows), 0)
    return F.pad(rows, (0, 0) * (rows.ndim - 1) + {"left": (gap, 0), "right": (0, gap)}[side], value=value)


def pad_packed_sequence(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    sizes = host_counts(batch_sizes)
    padded = _padded(pad_sequence(data.split(sizes), True, padding_value), total_length, padding_value)
    return padded.transpose(0, 1) if batch_first else padded, torch.tensor(_conjugate(sizes), device="cpu")


def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool, padding_value: float, padding_side: str = "right"
) -> Tensor:
    longest = max(map(len, sequences))
    padded = [_padded(sequence, longest, padding_value, padding_side) for sequence in sequences]
    return torch.stack(padded, 0 if batch_first else 1)
