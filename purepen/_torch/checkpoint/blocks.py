"""Honour a checkpoint: run its block as usual, then swap the block's graph for one node that replays it."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from purepen._core.arrays import Tree
from purepen._torch import arrays as xp
from purepen._torch import graph, zeros
from purepen._torch.checkpoint.recomputed import PurepenRecomputed, Recipe, Results
from purepen._torch.checkpoint.recorder import Input, Recorder, Span, fault_of
from purepen._torch.checkpoint.tape import Tape
from purepen._torch.compat import private
from purepen._torch.compat.private import pytree
from purepen._torch.plan import Rules
from purepen._torch.restore.snapshot import Snapshot
from purepen._torch.seen import Seen


class Checkpoints:
    """Those of the passes since `snapshot`. A block that no tape can stand for keeps its graph.

    So does a tensor that leaves a block by another way than its result, such as a hook.
    """

    def __init__(self, snapshot: Snapshot, seen: Seen, device: torch.device) -> None:
        self._snapshot, self._seen = snapshot, seen
        self.recorder = Recorder(device, functools.partial(_is_state, snapshot))
        self._relied_on: list[Input] = []

    def begin(self, rules: Rules) -> Span | None:
        is_wanted = rules.recomputes and torch.is_grad_enabled() and not self.recorder.is_inside
        return self.recorder.open() if is_wanted and not private.in_forward_mode() else None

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
        recorder.erase(span)
        self._seen.redraws |= tape.draws
        if recipe is Recipe:
            self._relied_on += [*span.inputs.values(), *_sharing_memory(outputs)]
        reached = private.unseen(self._reached_by_zeros, span, outputs) if self._seen.flat else []
        replay = functools.partial(
            PurepenRecomputed.apply, recipe(tape, None if is_transformed else _cut(outputs))
        )
        found = recorder.call(replay, *span.tensors)
        if reached:
            zeros.mark(self._seen.flat, found[0], reached)
        new = {id(old): tensor for old, tensor in zip(outputs, found, strict=True) if tensor is not old}
        leaves = [new.get(id(leaf), leaf) for leaf in leaves]
        return pytree.tree_unflatten(leaves, structure) if new else result, None

    def are_stale(self) -> bool:
        """Whether the critic has since overwritten a tensor that a replay needs."""
        needed, is_written = self._relied_on, self._snapshot.is_written
        return bool(needed) and any(given.has_changed or is_written(given.tensor) for given in needed)

    def _reached_by_zeros(self, span: Span, outputs: Sequence[Tensor]) -> list[private.Node]:
        """The inputs that marks within the block lead to."""
        edges = graph.edges(map(private.plain, span.tensors))
        part = graph.Part.behind_tensors(
            map(private.plain, outputs), range(span.first_node, private.next_node_number()), set(edges)
        )
        return list(zeros.behind_marks(part, edges, self._seen.flat).intersection(edges))


def _is_state(snapshot: Snapshot, tensor: Tensor) -> bool:
    """A small buffer may yet be overwritten."""
    if tensor.requires_grad:
        return False
    may_change = xp.is_small(tensor) and not isinstance(tensor, nn.Parameter)
    return snapshot.is_written(tensor) or (may_change and xp.address(tensor) in snapshot.guarded())


def _cut(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Where it can, an output stays the same object, which a hook may have caught."""
    return [tensor.detach() if private.is_view(tensor) else tensor.detach_() for tensor in outputs]


def _sharing_memory(outputs: Sequence[Tensor]) -> list[Input]:
    """The new node does not know that they do, so none of them may be overwritten."""
    addresses = xp.addresses(outputs)
    shared = [tensor for tensor, at in zip(outputs, addresses, strict=True) if addresses.count(at) > 1]
    return [Input(tensor.detach(), private.version(tensor)) for tensor in shared]
