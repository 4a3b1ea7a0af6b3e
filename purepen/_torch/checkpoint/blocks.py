"""Honour a checkpoint: run its block as usual, then swap the block's graph for one node that replays it."""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from purepen._core.arrays import Tree
from purepen._torch import arrays as xp
from purepen._torch.checkpoint.recomputed import PurepenRecomputed, Recipe, Results
from purepen._torch.checkpoint.recorder import Recorder, Span, fault_of
from purepen._torch.checkpoint.tape import Tape
from purepen._torch.compat import private
from purepen._torch.compat.private import pytree
from purepen._torch.route import Route
from purepen._torch.traits import Observations

_COPIED = 2**12
_Base: TypeAlias = weakref.ref[Tensor] | None


class _Result(NamedTuple):
    """A result of a replaced block. If the block gave a view, its `base` has kept the block's own graph."""

    tensor: Tensor
    version: int
    base: _Base
    first_node: int

    def is_bypassed(self) -> bool:
        """A hook on it would not see the block's own uses of it, nor would the base's graph show a write."""
        if self.base and self.base() is not None and private.version(self.tensor) != self.version:
            return True
        return bool(private.hooks_of(self.tensor))


class Checkpoints:
    """The checkpoints of some passes. A block that no tape can stand for keeps its graph.

    So does a tensor that leaves a block by another way than its result, such as a hook.
    """

    def __init__(
        self,
        held: Callable[[], Mapping[int, Tensor]],
        seen: Observations,
        device: torch.device,
        *,
        is_on: bool,
    ) -> None:
        """`held` gives the critic's own tensors, by their address."""
        self._seen, self.recorder = seen, Recorder(device, functools.partial(_is_state, held))
        self._is_on, self._results = is_on, list[_Result]()

    def begin(self, route: Route) -> Span | None:
        is_wanted = self._is_on and route.order and not route.compiles and torch.is_grad_enabled()
        is_possible = not (self.recorder.is_inside or private.in_forward_mode())
        return self.recorder.open() if is_wanted and is_possible else None

    def were_bypassed(self) -> bool:
        """Whether the pass that has just ended did something to a block's result that a replay would miss."""
        results, self._results = self._results, []
        return any(map(_Result.is_bypassed, results))

    def end(self, span: Span | None, result: Tree) -> Tree:
        """`result`, from the new node if there can be one. No mode of ours may be watching."""
        return result if span is None else self.replaced(span, result, Recipe)[0]

    def replaced(
        self, span: Span, result: Tree, recipe: Callable[[Tape, Results | None], Recipe]
    ) -> tuple[Tree, str | None]:
        """`result`, from a node that follows the `recipe`; or as it is, with the reason."""
        recorder, is_transformed = self.recorder, private.in_transform()
        leaves, structure = pytree.tree_flatten(result)
        made = {id(t): t for t in leaves if xp.is_inexact(t) and recorder.made(span, t)}
        outputs = [tensor for tensor in made.values() if tensor.requires_grad or is_transformed]
        tape = recorder.close(span, outputs)
        if not outputs or (fault := fault_of(span, tape, outputs)):
            return result, fault if outputs else None
        if recipe is Recipe and any(itertools.starmap(_may_overlap, itertools.combinations(outputs, 2))):
            return result, "returns two views of the same elements"  # the new node would not know
        recorder.erase(span)
        self._seen.redraws |= tape.draws
        bases = [weakref.ref(private.base_of(t)) if private.is_view(t) else None for t in outputs]
        replay = functools.partial(
            private.apply, PurepenRecomputed, recipe(tape, None if is_transformed else _cut(outputs))
        )
        found = recorder.call(replay, *span.tensors)
        if recipe is Recipe:
            self._watch(span, found, bases)
        new = {id(old): tensor for old, tensor in zip(outputs, found, strict=True) if tensor is not old}
        leaves = [new.get(id(leaf), leaf) for leaf in leaves]
        return pytree.tree_unflatten(leaves, structure) if new else result, None

    def _watch(self, span: Span, results: Sequence[Tensor], bases: Sequence[_Base]) -> None:
        """These take the place of the results of the blocks within, which must be freed."""
        watched = self._results
        while watched and watched[-1].first_node >= span.first_node and not watched[-1].is_bypassed():
            watched.pop()
        for tensor, base in zip(results, bases, strict=True):
            watched.append(_Result(tensor, private.version(tensor), base, span.first_node))


def _is_state(held: Callable[[], Mapping[int, Tensor]], tensor: Tensor) -> bool:
    """Whether it lies in a buffer so small that a copy at each use is cheap.

    A larger one is read in place. If the block overwrites that, it keeps its graph. If later code does,
    autograd raises.
    """
    own = held().get(xp.address(tensor))
    return own is not None and not isinstance(own, nn.Parameter) and xp.is_small(own, _COPIED)


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    """Two slices of one tensor do not, if along some axis one ends before the other begins."""
    if xp.address(a) != xp.address(b):
        return False
    a, b = sorted(map(private.plain, (a, b)), key=Tensor.storage_offset)
    gap, sizes = b.storage_offset() - a.storage_offset(), list(map(max, a.shape, b.shape))
    for axis, stride in enumerate(a.stride() if a.stride() == b.stride() else ()):
        if stride and not gap % stride and gap // stride >= a.shape[axis]:
            both = [*sizes[:axis], gap // stride + b.shape[axis], *sizes[axis + 1 :]]
            if _has_distinct_elements(both, a.stride()):
                return False
    return True


def _has_distinct_elements(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    extent = 1
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride < extent:
            return False
        extent += (size - 1) * stride
    return True


def _cut(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Detach the outputs. Where it can, each stays the same object, which a hook may have caught."""
    cut = [tensor.detach() if private.is_view(tensor) else tensor.detach_() for tensor in outputs]
    for old, new in zip(outputs, cut, strict=True):
        vars(new).update(vars(old) | vars(new))
    return cut
