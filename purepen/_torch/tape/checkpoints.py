"""Honour a checkpoint: run its block as usual, then swap the block's graph for one node that replays it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._torch import arrays as xp
from purepen._torch import zeros
from purepen._torch.compat import private
from purepen._torch.compat.private import pytree
from purepen._torch.sandbox.seen import Seen
from purepen._torch.tape.recomputed import PurepenRecomputed, Recipe, Results
from purepen._torch.tape.recorder import Input, Recorder, Span, fault_of
from purepen._torch.tape.tape import Nested, Tape


class Checkpoints:
    """Those of one pass. A block that no tape can stand for keeps its graph, which is as right.

    So does a tensor that leaves a block by another way than its result, such as a hook.
    """

    def __init__(self, recorder: Recorder, seen: Seen, *, are_honoured: bool) -> None:
        self._recorder, self._seen, self._are_honoured = recorder, seen, are_honoured
        self._relied_on: list[Input] = []

    def begin(self) -> Span | None:
        is_wanted = self._are_honoured and torch.is_grad_enabled() and not self._recorder.is_inside
        return self._recorder.open() if is_wanted else None

    def end(self, span: Span | None, result: Tree) -> Tree:
        """`result`, from the new node. No mode of ours may be watching."""
        if span is None:
            return result
        recorder, is_transformed = self._recorder, private.in_transform()
        leaves, structure = pytree.tree_flatten(result)
        made = {id(t): t for t in leaves if xp.is_inexact(t) and recorder.made(span, t)}
        outputs = [tensor for tensor in made.values() if tensor.requires_grad or is_transformed]
        tape = recorder.close(span, outputs)
        if not outputs or fault_of(span, tape, outputs):
            return result
        recorder.erase(span)
        self._relied_on += [*span.inputs.values(), *_sharing_memory(outputs)]
        reached = [] if is_transformed or not self._seen.pruned else _reached_by_zeros(outputs, span.tensors)
        found = recorder.call(Replay(tape, None if is_transformed else _cut(outputs)), *span.tensors)
        if reached:
            zeros.mark(found[0], reached)
        new = {id(old): tensor for old, tensor in zip(outputs, found, strict=True) if tensor is not old}
        leaves = [new.get(id(leaf), leaf) for leaf in leaves]
        return pytree.tree_unflatten(leaves, structure) if new else result

    @property
    def any_taken(self) -> bool:
        return bool(self._relied_on)

    @property
    def are_stale(self) -> bool:
        """Whether the critic has since overwritten a tensor that a replay needs."""
        return any(given.has_changed for given in self._relied_on)


class Replay(Nested):
    """`known` are its results the first time. After that it runs as a step of an outer tape."""

    def __init__(self, tape: Tape, known: Results | None) -> None:
        self.tape, self._recipe = tape, Recipe(tape, known)

    def __call__(self, *inputs: Tensor) -> Results:
        return PurepenRecomputed.apply(self._recipe, *inputs)


def _reached_by_zeros(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[private.Node]:
    """The inputs that marks within the block lead to."""
    edges = zeros.edges(inputs)
    return list(zeros.behind_gradient(outputs, inputs, zeros.marked, edges).intersection(edges))


def _cut(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Where it can, an output stays the same object, which a hook may have caught."""
    return [tensor.detach() if private.is_view(tensor) else tensor.detach_() for tensor in outputs]


def _sharing_memory(outputs: Sequence[Tensor]) -> list[Input]:
    """The new node does not know that they do, so none of them may be overwritten."""
    addresses = [xp.address(tensor) for tensor in outputs]
    shared = [tensor for tensor, at in zip(outputs, addresses, strict=True) if addresses.count(at) > 1]
    return [Input(tensor.detach(), private.version(tensor)) for tensor in shared]
