"""A recorded stretch of ops, as a function."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from purepen._core.errors import UnsupportedCritic
from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.compat import private, trees
from purepen._torch.compat.private import pytree
from purepen._torch.random.generators import FullPosition, Position, rewound
from purepen._torch.settings import NO_CHANGE, attention_kernels


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for a tensor. One that is `scratch` may be written to, so each run takes a copy."""

    number: int
    scratch: bool = False

    def filled(self, values: dict[int | None, Tensor]) -> Tensor:
        return values[self.number].clone() if self.scratch else values[self.number]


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


class Digest(NamedTuple):
    """A digest of what a kernel of the user's gave. Its Python may draw, or read something that changes."""

    name: str
    digest: Tensor
    tolerance: float

    @staticmethod
    def of(name: str, result: Argument) -> "Digest | None":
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
        return Digest(
            name, torch.func.debug_unwrap(digest), max(torch.finfo(t.dtype).eps for t in floats) ** 0.5
        )

    def confirm(self, result: Argument) -> None:
        again = Digest.of(self.name, result)
        if again is None or again.digest.shape != self.digest.shape:  # under another `vmap` than before
            return
        if xp.anywhere((again.digest - self.digest).norm() > self.tolerance * self.digest.norm()):
            raise UnsupportedCritic(
                f"purepen ran {self.name} again, in place of keeping its activations, and it gave other "
                "values. Draw with torch or with NumPy's global generator, and pass it whatever else it "
                "reads as an argument; or leave it out of the checkpoint."
            )


class TapedOp(NamedTuple):
    """A recorded call of one op.

    Attributes:
        ways: Its replacement, if it took one, and then the op itself.
        operands: Its arguments and then its keywords' values, without their tensors.
        keywords: The names of those keywords.
        plain: The position and slot of each operand that requires a gradient, as most do.
        nested: The positions of the other operands that hold tensors. Each has a `Slot` in its place.
        reads: All of the slots.
        results: The slot of each leaf of its result, or None for one that is no tensor.
        settings: Whether autograd was recording, and autocast's dtype.
    """

    ways: Sequence[Function]
    operands: list[Argument]
    keywords: tuple[str, ...]
    plain: list[tuple[int, int]]
    nested: list[int]
    reads: list[int]
    results: list[int | None]
    settings: tuple[bool, torch.dtype | None]
    draws: Draws | None
    check: Digest | None


class Tape:
    """`steps` as a function from the tensors in the slots `inputs` to those in `outputs`."""

    def __init__(self, steps: list[TapedOp], inputs: list[int], outputs: list[int], kind: str) -> None:
        self._inputs, self._outputs, self._kind = inputs, outputs, kind
        self.draws = any(step.draws for step in steps)
        needed: set[int | None] = {*outputs, None}
        spent = []
        for step in reversed(steps):
            spent.append(last_used := {*step.results, *step.reads} - needed)
            needed |= last_used
        stretches = itertools.groupby(zip(steps, reversed(spent), strict=True), lambda at: at[0].settings)
        self._stretches = [(settings, list(stretch)) for settings, stretch in stretches]

    def __call__(self, *tensors: Tensor, checks: bool = True) -> list[Tensor]:
        """Replay the ops. With `checks`, the tensors must have the values that were recorded."""
        values: dict[int | None, Tensor] = dict(zip(self._inputs, tensors, strict=True))
        for (records, dtype), stretch in self._stretches:
            with torch.set_grad_enabled(records), _autocast(self._kind, dtype):
                for step, spent in stretch:
                    _replay(step, values, checks=checks)
                    for slot in spent:
                        del values[slot]
        return [values[slot] for slot in self._outputs]


def _replay(step: TapedOp, values: dict[int | None, Tensor], *, checks: bool) -> None:
    ways, args, keywords, plain, nested, _, results, _, draws, check = step
    args, kwargs = args.copy(), {}
    for position, slot in plain:
        args[position] = values[slot]
    for position in nested:
        args[position] = trees.mapped(Slot, lambda slot: slot.filled(values), args[position])
    if keywords:
        args, kwargs = args[: -len(keywords)], dict(zip(keywords, args[-len(keywords) :], strict=True))
    if draws or len(ways) > 1:
        with draws.repeated(kwargs) if draws else NO_CHANGE:
            result, _ = first_of(ways, args, kwargs)
    else:
        result = ways[0](*args, **kwargs)
    if check and checks:
        check.confirm(result)
    if type(result) is Tensor:
        values[results[0]] = result
    else:
        values.update(zip(results, trees.leaves(result), strict=True))
        values.pop(None, None)


def first_of(
    ways: Sequence[Function], args: Arguments, kwargs: Keywords
) -> tuple[Argument, Sequence[Function]]:
    """The first result that is not `NotImplemented`, and the ways from the one that gave it."""
    while (result := ways[0](*args, **kwargs)) is NotImplemented and len(ways) > 1:
        ways = ways[1:]
    return result, ways


def _autocast(kind: str, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[object]:
    if dtype == xp.autocast_dtype(kind):
        return NO_CHANGE
    return torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False)
