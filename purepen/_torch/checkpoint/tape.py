"""A recorded stretch of ops, as a function."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from purepen._core.arrays import Structure
from purepen._core.errors import UnsupportedCritic
from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument
from purepen._torch.compat import private
from purepen._torch.compat.private import pytree
from purepen._torch.random.generators import FullPosition, Position, rewound
from purepen._torch.settings import NO_CHANGE, attention_kernels


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for a tensor. One that is `scratch` may be written to, so each run takes a copy."""

    number: int
    scratch: bool = False


class Draws:
    """What decides an op's random numbers: the generators, and which attention kernels are allowed."""

    def __init__(self, device: torch.device, own: torch.Generator | None, *, is_python: bool) -> None:
        self.position, self._kernels = (FullPosition if is_python else Position)(device), attention_kernels()
        self._device, self._own = device, None if own is None else own.clone_state()

    @contextlib.contextmanager
    def repeated(self, kwargs: dict[str, Argument]) -> Iterator[None]:
        if self._own is not None:
            kwargs["generator"] = self._own.clone_state()
        kernels = NO_CHANGE if self._kernels == attention_kernels() else sdpa_kernel(self._kernels)
        with rewound(self._device, self.position), kernels:
            yield


class Check(NamedTuple):
    """A digest of what a kernel of the user's gave. Its Python may draw, or read something that changes."""

    name: str
    digest: Tensor
    tolerance: float

    @staticmethod
    def of(name: str, result: Argument) -> "Check | None":
        floats = [leaf.detach() for leaf in pytree.tree_leaves(result) if xp.is_float(leaf) and leaf.numel()]
        if not floats or private.is_tracing() or floats[0].is_meta or xp.is_capturing(floats[0].device):
            return None
        with torch.no_grad():
            # Sums along the first and the last axis, so that a permutation shows too.
            parts = [torch.atleast_2d(tensor).flatten(0, -2) for tensor in floats]
            sums = [
                part.sum(axis, dtype=xp.wide_dtype(part)).to(floats[0].device)
                for part in parts
                for axis in (0, 1)
            ]
            digest = torch.cat([torch.func.debug_unwrap(part).flatten() for part in sums])
        return Check(
            name, torch.func.debug_unwrap(digest), max(torch.finfo(t.dtype).eps for t in floats) ** 0.5
        )

    def confirm(self, result: Argument) -> None:
        again = Check.of(self.name, result)
        if again is None or again.digest.shape != self.digest.shape:  # under another `vmap` than before
            return
        if xp.anywhere((again.digest - self.digest).norm() > self.tolerance * self.digest.norm()):
            raise UnsupportedCritic(
                f"purepen ran {self.name} again, in place of keeping its activations, and it gave other "
                "values. Draw with torch or with NumPy's global generator, and pass it whatever else it "
                "reads as an argument; or leave it out of the checkpoint."
            )


class Step(NamedTuple):
    """One op.

    Attributes:
        ways: Its rule, if it took one, and then the op itself.
        operands: The leaves of `(args, kwargs)`, with a `Slot` for each tensor.
        results: The slot of each leaf of its result, or None for one that is no tensor.
    """

    ways: Sequence[Function]
    operands: list[object]
    structure: Structure
    results: list[int | None]
    grad_enabled: bool
    autocast: torch.dtype | None
    draws: Draws | None
    check: Check | None

    def run(self, values: dict[int, Tensor], kind: str, *, checks: bool) -> None:
        with torch.set_grad_enabled(self.grad_enabled), _autocast(kind, self.autocast):
            args, kwargs = pytree.tree_unflatten([_filled(o, values) for o in self.operands], self.structure)
            with self.draws.repeated(kwargs) if self.draws else NO_CHANGE:
                result = next(r for way in self.ways if (r := way(*args, **kwargs)) is not NotImplemented)
        if self.check and checks:
            self.check.confirm(result)
        pairs = zip(self.results, pytree.tree_leaves(result), strict=True)
        values.update((slot, leaf) for slot, leaf in pairs if slot is not None)


class Tape:
    """`steps` as a function from the tensors in the slots `inputs` to those in `outputs`."""

    def __init__(self, steps: list[Step], inputs: list[int], outputs: list[int], kind: str) -> None:
        self._steps, self._inputs, self._outputs, self._kind = steps, inputs, outputs, kind
        self.draws = any(step.draws for step in steps)
        last = {
            slot: index
            for index, step in enumerate(steps)
            for slot in (*step.results, *(item.number for item in step.operands if isinstance(item, Slot)))
            if slot is not None and slot not in outputs
        }
        self._spent: list[list[int]] = [[] for _ in steps]
        for slot, index in last.items():
            self._spent[index].append(slot)

    def __call__(self, *tensors: Tensor, checks: bool = True) -> list[Tensor]:
        """With `checks`, the tensors must have the values that were recorded."""
        values = dict(zip(self._inputs, tensors, strict=True))
        for step, spent in zip(self._steps, self._spent, strict=True):
            step.run(values, self._kind, checks=checks)
            for slot in spent:
                del values[slot]
        return [values[slot] for slot in self._outputs]


def _filled(operand: object, values: dict[int, Tensor]) -> object:
    if not isinstance(operand, Slot):
        return operand
    return values[operand.number].clone() if operand.scratch else values[operand.number]


def _autocast(kind: str, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[object]:
    if dtype == xp.autocast_dtype(kind):
        return NO_CHANGE
    return torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False)
