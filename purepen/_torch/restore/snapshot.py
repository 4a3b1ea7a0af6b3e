"""The critic as it was before it ran. It runs as it is, and changes what it likes; this puts it back."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from purepen._torch import arrays as xp
from purepen._torch.compat import private
from purepen._torch.restore.boxes import Boxes
from purepen._torch.restore.state import Box, Edit, State, Write, edits_since, entry


class _Backup(NamedTuple):
    """`memory` is the tensor's own, which it gives up if its `.data` is assigned."""

    tensor: Tensor
    memory: Tensor
    values: Tensor
    version: int


class Snapshot:
    """Attributes are copied at once. A tensor is copied when `mode.py` sees that it is to be overwritten.

    Args:
        tensors: Those to guard besides the modules' own.
        origins: The caller's tensor for each of those that is a stand-in.
    """

    def __init__(self, tensors: Sequence[Tensor], origins: Mapping[Tensor, Tensor]) -> None:
        self._origins, self._boxes = origins, list[Boxes]()
        self._unsorted: list[Callable[[], Iterable[Tensor]]] = [lambda: tensors]
        self._guarded: dict[int, dict[int, Tensor]] = {}
        self._backups: dict[int, list[_Backup]] = {}
        self._written: dict[int, Tensor] = {}
        self._scripted: list[tuple[Box, Box]] = []
        self._overrides: list[Edit] = []
        self._flags: dict[Tensor, bool] = {}
        self._cached = set(private.parametrize_cache())
        self._gradients: dict[Tensor, Tensor | None] = {}
        self.hooked: dict[Tensor, set[int] | None] = {}
        """The leaves on which the critic put gradient hooks, with the keys of those that they had before."""

    def add(self, modules: Sequence[nn.Module]) -> None:
        self._boxes.append(boxes := Boxes(modules))
        self._unsorted.insert(0, boxes.tensors)

    def add_unseen(self, module: nn.Module) -> None:
        """One whose ops no mode sees: it is TorchScript, or runs on other threads. Its buffers are copied."""
        table = getattr(module, private.BUFFERS)
        self._scripted += [] if isinstance(table, dict) else [(table, dict(table.items()))]
        self._unsorted.append(functools.partial(module.parameters, recurse=False))
        for buffer in module.buffers(recurse=False):
            self.guard(buffer)
            self.before_write(buffer)

    def override(self, box: Box, key: object, value: object) -> None:
        """An edit of our own, which is no part of the critic's state."""
        self._overrides.append(edit := Edit(box, key, entry(box, key), value))
        edit.put(value)

    def guard(self, tensor: Tensor) -> None:
        self._unsorted.append(lambda: [tensor])

    def guarded(self) -> Mapping[int, Mapping[int, Tensor]]:
        """By their memory's address. Most critics write to none, so they are sorted only when asked for."""
        if self._unsorted:
            with private.function_modes_off():
                tensors = [tensor for source in self._unsorted for tensor in source()]
                for address, tensor in zip(xp.addresses(tensors), tensors, strict=True):
                    self._guarded.setdefault(address, {})[id(tensor)] = tensor
            self._unsorted = []
        return self._guarded

    def is_written(self, tensor: Tensor) -> bool:
        """Whether it lies in memory that was overwritten, or was given other memory."""
        return bool(self._backups) and (xp.address(tensor) in self._backups or id(tensor) in self._written)

    def written(self) -> list[Tensor]:
        return list(self._written.values())

    def before_write(self, target: Tensor) -> bool:
        """Copy whatever is guarded in the memory of `target`, and say whether there is any."""
        address = xp.address(target)
        if address not in self._backups and (sharers := self.guarded().get(address)):
            self._backups[address] = private.unseen(_back_up, sharers.values())
            self._written.update(sharers)
        return address in self._backups

    def before_flag(self, parameter: Tensor) -> None:
        """Before its `requires_grad` is set."""
        if id(parameter) in self.guarded().get(xp.address(parameter), ()):
            self._flags.setdefault(parameter, parameter.requires_grad)

    def before_hook(self, leaf: Tensor) -> None:
        self.hooked.setdefault(leaf, private.hook_keys(leaf))

    def before_accumulation(self, leaf: Tensor) -> None:
        """Before a `backward()` of the critic's own adds to its `.grad`."""
        if leaf not in self._gradients:
            self._gradients[leaf] = leaf.grad
            leaf.grad = None if leaf.grad is None else leaf.grad.clone()

    def restore(self, *, keeps_values: bool = False) -> State:
        """Put everything back, and return what had changed. An interrupted call can be made again."""
        state = State()
        for edit in reversed(self._overrides):
            if edit.holds(edit.new):
                edit.put(edit.old)
        for boxes in self._boxes:
            state.edits += boxes.edits()
        for table, old in self._scripted:
            state.edits += edits_since(table, old)
        for edit in reversed(state.edits):
            edit.put(edit.old)
        if self._backups:
            backups = [backup for backups in self._backups.values() for backup in backups]
            for tensor, _, _, version in backups if keeps_values else ():
                write = Write(tensor.detach().clone(), private.version(tensor) != version)
                state.writes[self._origins.get(tensor, tensor)] = write
            private.unseen(_put_back, backups)
        for parameter, flag in self._flags.items():
            if parameter.requires_grad != flag:
                state.flags[self._origins.get(parameter, parameter)] = not flag
                private.unseen(parameter.requires_grad_, flag)
        for leaf, gradient in self._gradients.items():
            leaf.grad = gradient
        for leaf, keys in self.hooked.items():
            private.keep_hooks(leaf, keys)
        cache = private.parametrize_cache()
        for key in cache.keys() - self._cached if cache else ():  # their graph is about to be freed
            cache.pop(key, None)
        self._overrides, self._backups, self._written = [], {}, {}
        self._flags, self._gradients, self.hooked = {}, {}, {}
        return state


def _back_up(tensors: Iterable[Tensor]) -> list[_Backup]:
    """An expanded view cannot be written to, and has no memory that its base has not."""
    return [
        _Backup(tensor, memory, memory.clone(), private.version(tensor))
        for tensor in tensors
        for memory in [private.plain(tensor).data]
        if memory.layout is not torch.strided or memory.is_contiguous() or 0 not in memory.stride()
    ]


def _put_back(backups: Sequence[_Backup]) -> None:
    """With their versions, so that no graph from before the call takes them for changed."""
    tensors, memories, values, versions = zip(*backups, strict=True)
    plain = list(map(private.plain, tensors))
    private.copy_all(memories, values)
    for tensor, memory in zip(plain, memories, strict=True):
        if (
            memory.is_meta
            or private.is_tracing()
            or memory.layout is not torch.strided
            or not tensor.is_set_to(memory)
        ):
            tensor.data = memory
    private.set_versions(plain, versions)
