"""The state that a traced pass left, in a form that holds no object of the critic's."""

import enum
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.trees import Hole, Skeleton
from purepen._torch import arrays as xp
from purepen._torch.restore.stashes import spent
from purepen._torch.restore.state import Edit, Special, State, Write, entry

_PLAIN = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)


class Changes(NamedTuple):
    """A `State` whose tensors are the graph's outputs, and whose targets are known by their number."""

    written: list[tuple[int, bool]]
    edits: list[tuple[int, Hashable, Skeleton]]
    fault: str | None
    had_graph: list[bool]

    def state(self, objects: Sequence[Tree], tensors: Iterator[Tensor]) -> State:
        state = State(fault=self.fault)
        tensors = (spent(t) if flag else t for flag, t in zip(self.had_graph, tensors, strict=False))
        for number, is_counted in self.written:
            state.writes[objects[number]] = Write(next(tensors), is_counted)
        for number, key, skeleton in self.edits:
            old = objects[number].copy() if key is Special.CONTENTS else entry(objects[number], key)
            state.edits.append(Edit(objects[number], key, old, skeleton.filled(tensors)))
        return state


def split(state: State, objects: Sequence[object]) -> tuple[Changes, list[Tensor]]:
    """`objects` are all that the critic can reach. A tensor that is not among them was made by a pass."""
    numbers = {id(item): number for number, item in enumerate(objects)}
    writes = {target: write for target, write in state.writes.items() if id(target) in numbers}
    tensors, faults = [write.values for write in writes.values()], []

    def skeleton(target: object, value: Tree) -> Skeleton | None:
        leaves, structure = xp.flatten(value)
        found = [leaf for leaf in leaves if not isinstance(leaf, _PLAIN)]
        if id(target) not in numbers or not all(type(leaf) is Tensor for leaf in found):
            faults.append("compile=True repeats only the assignment of tensors, numbers and strings")
            return None
        tensors.extend(state.writes[leaf].values if leaf in state.writes else leaf for leaf in found)
        return Skeleton(xp, structure, tuple(Hole.ARRAY if type(leaf) is Tensor else leaf for leaf in leaves))

    edits = [
        (numbers[id(box)], key, found) for box, key, _, new in state.edits if (found := skeleton(box, new))
    ]
    written = [(numbers[id(target)], write.is_counted) for target, write in writes.items()]
    had_graph = [number >= len(writes) and not tensor.is_leaf for number, tensor in enumerate(tensors)]
    faults += ["compile=True does not repeat a change of requires_grad"] if state.flags else []
    return Changes(written, edits, next(iter(faults), None), had_graph), tensors
