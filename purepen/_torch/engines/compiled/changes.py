"""The state that a traced pass left, in a form that holds no object of the critic's."""

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.trees import Hole, Skeleton
from purepen._torch import arrays as xp
from purepen._torch.sandbox.stashes import spent
from purepen._torch.sandbox.state import State, Write

_PLAIN = (type(None), int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)


class Changes(NamedTuple):
    """A `State` whose tensors are the graph's outputs, and whose targets are known by their number."""

    written: list[tuple[int, bool]]
    assigned: list[tuple[int, str, Skeleton]]
    filled: list[tuple[int, Skeleton]]
    fault: str | None
    had_graph: list[bool]

    def state(self, objects: Sequence[Tree], tensors: Iterator[Tensor]) -> State:
        state = State(fault=self.fault)
        tensors = (spent(t) if flag else t for flag, t in zip(self.had_graph, tensors, strict=False))
        for number, is_counted in self.written:
            state.written[id(objects[number])] = Write(objects[number], next(tensors), is_counted)
        for number, name, skeleton in self.assigned:
            state.assigned[objects[number], name] = skeleton.filled(tensors)
        for number, skeleton in self.filled:
            state.filled[id(objects[number])] = objects[number], skeleton.filled(tensors)
        return state


def split(state: State, objects: Sequence[object]) -> tuple[Changes, list[Tensor]]:
    """`objects` are all that the critic can reach. A tensor that is not among them was made by a pass."""
    numbers = {id(item): number for number, item in enumerate(objects)}
    writes = [write for write in state.written.values() if id(write.target) in numbers]
    tensors, faults = [write.values for write in writes], []

    def skeleton(target: object, value: Tree) -> Skeleton | None:
        leaves, structure = xp.flatten(value)
        found = [leaf for leaf in leaves if not isinstance(leaf, _PLAIN)]
        if id(target) not in numbers or not all(type(leaf) is Tensor for leaf in found):
            faults.append("compile=True repeats only the assignment of tensors, numbers and strings")
            return None
        tensors.extend(
            state.written[id(leaf)].values if id(leaf) in state.written else leaf for leaf in found
        )
        return Skeleton(xp, structure, tuple(Hole.ARRAY if type(leaf) is Tensor else leaf for leaf in leaves))

    assigned = [
        (numbers[id(module)], name, found)
        for (module, name), new in state.assigned.items()
        if (found := skeleton(module, new))
    ]
    filled = [
        (numbers[id(box)], found) for box, new in state.filled.values() if (found := skeleton(box, new))
    ]
    written = [(numbers[id(write.target)], write.is_counted) for write in writes]
    had_graph = [number >= len(writes) and not tensor.is_leaf for number, tensor in enumerate(tensors)]
    faults += ["compile=True does not repeat a change of requires_grad"] if state.flags else []
    return Changes(written, assigned, filled, next(iter(faults), None), had_graph), tensors
