"""Which graph value each tensor holds, through views and in-place writes.

Autograd decides what is differentiable: a tensor is live if it requires grad. Where autograd is not
looking (a custom Function's forward, a decomposition) there is a `scope`, and whatever was computed
from a live tensor in that scope is live too.

A write is only logged against its storage. Each alias catches up when it is next read, so the usual
in-place activation costs nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from purepen._bridge.torch_to_jax import private, refusals
from purepen._bridge.torch_to_jax.graph import Graph, Value
from purepen._bridge.torch_to_jax.program import TENSOR, Layout
from purepen._torch.compat.private import next_node_number, node_number


@dataclass(slots=True)
class _Entry:
    tensor: Tensor  # held so that its id is not reused
    value: Value
    scope: object
    time: int
    address: int


class _Write(NamedTuple):
    time: int
    value: Value | None  # None if autograd did not see the write
    layout: Layout
    encoding: tuple[object, ...]
    root: Tensor
    scope: object


def _encoding(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.is_conj(), tensor.is_neg()


class Tracker:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.graph = Graph(inputs)
        self.scope: object = None
        self.made: dict[int, Tensor] = {}
        """Every tensor that an op returned, by id."""
        self.parts: dict[int, int] = {}
        """The split behind each result of `unsafe_split`. Its parts share a storage but no element."""
        self.resolved: set[int] = set()
        """Copies that are live though they do not require grad."""
        self.draws: set[int] = set()
        """Random draws, which are constants though they may require grad."""
        self._entries: dict[int, _Entry] = {}
        self._pinned: dict[int, tuple[Tensor, Value]] = {}
        self._writes: dict[int, list[_Write]] = {}
        self._time = 0
        self._constants: dict[int, dict[object, tuple[Tensor, Value]]] = {}
        self._given: list[tuple[Tensor, Tensor]] = []
        self._untouched: dict[int, list[Tensor]] = {}
        self._backups: list[tuple[Tensor, Tensor]] = []
        self._first_node = next_node_number()
        self._input_nodes = [get_gradient_edge(tensor).node for tensor in inputs if tensor.requires_grad]
        for tensor, node in zip(inputs, self.graph.inputs, strict=True):
            self._give(tensor, (node, 0))

    def is_live(self, tensor: Tensor) -> bool:
        if tensor.requires_grad or id(tensor) in self._pinned or id(tensor) in self.resolved:
            return True
        if self.scope is None:
            return False
        entry = self._entries.get(id(tensor))
        if entry is not None and entry.scope is self.scope:
            return True
        return any(write.scope is self.scope and write.value for write in self._writes_to(tensor))

    def read(self, tensor: Tensor) -> Value:
        if not self.is_live(tensor):
            return self.constant(tensor)
        if id(tensor) in self._pinned:
            return self._pinned[id(tensor)][1]
        entry = self._entries.get(id(tensor)) or self._meet(tensor)
        if entry.time != self._time or entry.address != tensor.data_ptr():
            self._catch_up(entry)
        return entry.value

    def bind(self, tensor: Tensor, value: Value) -> _Entry:
        entry = self._entries[id(tensor)] = _Entry(tensor, value, self.scope, self._time, tensor.data_ptr())
        return entry

    def pin(self, tensor: Tensor, value: Value) -> None:
        """Makes a tensor read as `value`, whatever happens to its storage."""
        self._pinned[id(tensor)] = tensor, value

    def constant(self, tensor: Tensor) -> Value:
        """Captures a copy of the tensor as it is now."""
        if tensor.layout is not torch.strided:
            return self.graph.capture(tensor.detach().to_dense())
        copies = self._constants.setdefault(private.storage_key(tensor), {})
        key = Layout.of(tensor), _encoding(tensor)
        if key not in copies:
            copy = tensor.detach().clone(memory_format=torch.contiguous_format)
            copies[key] = tensor, self.graph.capture(copy)
        return copies[key][1]

    def overlay(self, tensor: Tensor, old: Value, layout: Layout, new: Value) -> Value:
        """The value of `tensor`, once `old`, after `new` is written to its storage at `layout`."""
        args = (TENSOR, Layout.of(tensor), TENSOR, layout)
        return self.graph.step("overlay", args, (old, new), ((tuple(tensor.shape), tensor.dtype),)), 0

    def before_write(self, tensor: Tensor) -> None:
        for given in self._untouched.pop(private.storage_key(tensor), ()):
            self._backups.append((given, given.clone()))

    def after_write(self, tensor: Tensor, value: Value | None) -> None:
        self._time += 1
        self._constants.pop(private.storage_key(tensor), None)
        root = private.view_root(tensor)
        write = _Write(self._time, value, Layout.of(tensor), _encoding(tensor), root, self.scope)
        self._writes.setdefault(private.storage_key(tensor), []).append(write)
        if value is not None:
            self.bind(tensor, value)

    def close(self) -> None:
        """Gives the inputs and captured parameters back the values that the program starts from."""
        # A scope is a frame, which refers back to this tracker and would keep every activation alive.
        self.scope = None
        self._entries.clear()
        self._writes.clear()
        for alias, backup in reversed(self._backups):
            alias.copy_(backup)
        for tensor, alias in self._given:
            if not tensor.is_set_to(alias) and tensor.numel():
                tensor.data = alias

    def _give(self, tensor: Tensor, value: Value) -> _Entry:
        alias = tensor.data
        self._given.append((tensor, alias))
        self._untouched.setdefault(private.storage_key(tensor), []).append(alias)
        return self.bind(tensor, value)

    def _misses(self, write: _Write, tensor: Tensor) -> bool:
        ours, theirs = id(private.view_root(tensor)), id(write.root)
        return ours != theirs and ours in self.parts and self.parts[ours] == self.parts.get(theirs)

    def _writes_to(self, tensor: Tensor) -> Sequence[_Write]:
        return self._writes.get(private.storage_key(tensor), ()) if self._writes else ()

    def _reaches(self, write: _Write, tensor: Tensor) -> bool:
        """Whether the gradient of `tensor` flows to what was written."""
        return write.value is not None and (
            write.scope is not None or write.root is private.view_root(tensor)
        )

    def _meet(self, tensor: Tensor) -> _Entry:
        """Accounts for a live tensor that no recorded op produced."""
        if any(self._reaches(write, tensor) for write in self._writes_to(tensor)):
            entry = self.bind(tensor, self.constant(tensor))
            entry.time = 0
            return entry
        node = tensor.grad_fn
        custom = isinstance(node, BackwardCFunction)
        made = id(tensor) in self.made
        if made and (node is None or custom or id(tensor) in self.draws):
            return self.bind(tensor, self.constant(tensor))
        if made or (custom and node_number(node) >= self._first_node) or self._leads_to_inputs(node):
            return self.bind(tensor, self.graph.refuse(refusals.computed_elsewhere()))
        return self._give(tensor, self.graph.capture(tensor))

    def _leads_to_inputs(self, node: Any) -> bool:
        """True of a tensor that was computed from them where the mode does not reach: on another thread."""
        pending, seen = [node], set()
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                pending += [following for following, _ in node.next_functions]
        return not seen.isdisjoint(self._input_nodes)

    def _catch_up(self, entry: _Entry) -> None:
        tensor = entry.tensor
        unseen_change = entry.address != tensor.data_ptr()
        for write in self._writes_to(tensor):
            if write.time <= entry.time or self._misses(write, tensor):
                continue
            if write.value is None or not self._reaches(write, tensor):
                unseen_change = True
            elif write.encoding != _encoding(tensor):
                entry.value = self.graph.refuse(refusals.reinterpreted())
            elif write.layout == Layout.of(tensor):
                entry.value, unseen_change = write.value, False
            else:
                entry.value = self.overlay(tensor, entry.value, write.layout, write.value)
        if unseen_change:
            reads = (entry.value, self.constant(tensor))
            results = ((tuple(tensor.shape), tensor.dtype),)
            entry.value = self.graph.step("revalue", (TENSOR, TENSOR), reads, results), 0
        entry.time, entry.address = self._time, tensor.data_ptr()
