"""A recorded forward pass: which ATen ops ran on which values. It holds no tensor."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class Placeholder(enum.Enum):
    """Stands in a step's arguments wherever a tensor stood."""

    TENSOR = enum.auto()

    __hash__ = object.__hash__


TENSOR = Placeholder.TENSOR
_LEAST_TURNS = 8

Spec = tuple[tuple[int, ...], torch.dtype]
"""A tensor's shape and dtype."""


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


class AtenCall(NamedTuple):
    op: str
    """A key of the translation table."""
    args: tuple[Any, ...]
    """Every argument in the schema's order, with tuples for lists and `TENSOR` for tensors."""
    reads: tuple[int, ...]
    """The value for each `TENSOR`, then the result taken from torch, if the translation asks for one."""
    results: tuple[Spec | None, ...]


@dataclass(frozen=True)
class AtenProgram:
    """Values are numbered: the inputs, then the captured tensors, then each step's results."""

    steps: tuple[AtenCall, ...]
    outputs: tuple[int, ...]
    device: str
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.steps, self.outputs, self.device)))

    def __hash__(self) -> int:
        return self._hash

    @property
    def is_unrolled_loop(self) -> bool:
        """Whether it is mostly a few ops over and over, which keep reading one value, such as a weight."""
        kinds = {(step.op, step.results) for step in self.steps}
        reads = Counter(number for step in self.steps for number in step.reads)
        return len(self.steps) > 4 * len(kinds) and max(reads.values()) >= _LEAST_TURNS
