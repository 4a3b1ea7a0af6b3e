"""A module's state is its buffers and attributes. This module saves it before some passes, and puts it back.

Nothing here watches an op. Most critics change nothing, so the loops run in C, over all the modules at once.
"""

import functools
import operator
import threading
from collections.abc import Callable, Container, Mapping, MutableMapping, Sequence
from itertools import chain, filterfalse
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from purepen._torch import arrays as xp
from purepen._torch.compat import private
from purepen._torch.parameters import Parameters, named_submodules

Table: TypeAlias = MutableMapping[Any, Any]
"""A module's `__dict__`, or one of torch's tables in it: of buffers, parameters, children or hooks."""
Entry: TypeAlias = tuple[Table, str, Tensor]

_LONG = 1024
"""A list or dict of this length is taken for a log, and is not copied."""
_CONTAINERS = (list, dict, set)
_buffers_of = operator.attrgetter(private.BUFFERS)
# A flag such as `self.is_set_up` often stands for a child or a hook, so those are put back with it.
_tables_of = operator.attrgetter(
    private.BUFFERS, private.PARAMETERS, private.CHILDREN, *private.FORWARD_HOOKS
)
_swapping: list["Snapshot"] = []
"""The snapshots whose copies are in modules just now, on any thread."""
_lock = threading.RLock()


class Snapshot:
    """Undoes, on `restore`, all that it was told to save.

    Attributes:
        swapped: Each tensor that has a copy in its place, by the id of that copy.
        keeps_cached: Whether the weights that `parametrize.cached()` takes in meanwhile are to stay there.
    """

    def __init__(self, *, keeps_cached: bool = False) -> None:
        self.keeps_cached = keeps_cached
        self._undo: list[Callable[[], object]] = []
        self._saved: list[dict[Any, Any]] = []
        self._large: dict[Tensor, int] = {}
        self._cached = set(private.parametrize_cache())
        self.swapped: dict[int, tuple[Tensor, Tensor]] = {}

    def swap_in_copies(self, modules: Sequence[nn.Module], besides: Container[int] = ()) -> None:
        """Give the modules copies of their tensors, `besides` those ids. No graph is spoilt by `restore`."""
        entries = [entry for entry in self._save_tables(modules) if id(entry[2]) not in besides]
        if not entries:
            return
        originals = list(dict.fromkeys(tensor for _, _, tensor in entries))
        copies = dict(zip(originals, _copies(originals), strict=True))
        with _lock:
            self.swapped.update((id(copy), (copy, original)) for original, copy in copies.items())
            _swapping.extend([] if self in _swapping else [self])
        for table, name, tensor in entries:
            table[name] = copies[tensor]

    def save(self, modules: Sequence[nn.Module], *, copies_large: bool) -> None:
        """Leave the modules their own tensors, which `restore` overwrites with the present values."""
        if tensors := list(dict.fromkeys(tensor for _, _, tensor in self._save_tables(modules))):
            large = list(filterfalse(xp.is_small, tensors))
            self._large.update(zip(large, map(private.version, large), strict=True))
            self.save_values(tensors if copies_large or not large else list(filter(xp.is_small, tensors)))

    def save_values(self, tensors: Sequence[Tensor]) -> None:
        if tensors:
            self._undo.append(private.unseen(_restorer, list(map(private.plain, tensors))))

    def save_containers(self, modules: Sequence[nn.Module]) -> None:
        """The lists, dicts and sets among the attributes. A long list is only cut back to its length."""
        for attributes in map(vars, modules):
            for name in attributes.keys() - private.MODULE_ATTRIBUTES:
                if isinstance(box := attributes[name], _CONTAINERS):
                    if len(box) < _LONG:
                        self._undo.append(functools.partial(_refill, box, contents(box)))
                    elif isinstance(box, list):
                        self._undo.append(functools.partial(_cut_back, box, len(box)))

    def override(self, table: Table, key: object, value: object) -> None:
        """Make an edit of our own, which is no part of the critic's state."""
        old = {key: table[key]} if key in table else {}
        self._undo.append(functools.partial(_withdraw, table, key, value, old))
        table[key] = value

    def was_written(self, large: Tensor) -> bool:
        """Whether a large tensor of the saved modules has been changed in place since."""
        return large in self._large and self._large[large] != private.version(large)

    def wrote_large(self) -> bool:
        return any(map(self.was_written, self._large))

    def restore(self) -> bool:
        """Put everything back, and say whether a change showed. If it is interrupted it can be run again."""
        changed = False
        while self._undo:
            changed |= bool(self._undo[-1]())
            self._undo.pop()
        if self.swapped:
            changed |= any(private.version(copy) for copy, _ in self.swapped.values())
            self._hand_over()
        cache = private.parametrize_cache()
        for key in cache.keys() - self._cached if cache else ():
            if not (self.keeps_cached and getattr(cache.get(key), "requires_grad", False)):
                cache.pop(key, None)
        self._saved = []
        return changed

    def _hand_over(self) -> None:
        """Another thread's snapshot may have taken our copies for the originals."""
        with _lock:
            for other in _swapping:
                for saved in () if other is self else other._saved:
                    saved.update(
                        {k: self.swapped[id(v)][1] for k, v in saved.items() if id(v) in self.swapped}
                    )
            _swapping[:] = [other for other in _swapping if other is not self]
            self.swapped = {}

    def _save_tables(self, modules: Sequence[nn.Module]) -> list[Entry]:
        tables = [*map(vars, modules), *chain.from_iterable(map(_tables_of, modules))]
        full, empty = list(filter(None, tables)), list(filterfalse(None, tables))
        try:
            saved = list(map(dict.copy, full))
        except TypeError:  # TorchScript's tables, of which only the entries can change
            saved = [dict(table.items()) for table in full]
        self._saved += saved
        self._undo.append(functools.partial(_put_back, full, saved, empty, self.swapped))
        return tensors_of(modules)


def tensors_of(modules: Sequence[nn.Module]) -> list[Entry]:
    """The buffers and tensor attributes, less those that require a gradient: weights, or activations."""
    tables: list[Any] = list(filter(None, map(_buffers_of, modules)))
    attributes = list(map(vars, modules))
    if any(map(_is_tensor_type, set(map(type, chain.from_iterable(map(dict.values, attributes)))))):
        tables += attributes
    kinds = set(filter(_is_tensor_type, set(map(type, chain.from_iterable(map(_values, tables))))))
    return [
        (table, name, value)
        for table in tables
        for name, value in list(table.items())
        if type(value) in kinds and not value.requires_grad
    ]


def contents(box: Any) -> list[object]:
    """A list's or a set's items; a dict's keys and then its values."""
    return [*box, *box.values()] if isinstance(box, dict) else list(box)


def named_buffers(parameters: Parameters, is_written: Callable[[Tensor], bool]) -> dict[str, Tensor]:
    """Copies, under the names that `load_state_dict` expects. A dict of `params` may have given others.

    A large table is not copied unless it `is_written`.
    """
    named, given = {}, parameters.in_place_of_own()
    for place, root in parameters.named_roots() if any(map(_buffers_of, parameters.modules)) else ():
        for prefix, module in named_submodules(root):
            for name, own in _buffers_of(module).items():
                if own is not None and not nn.parameter.is_lazy(own):
                    buffer = given.get(own, own)
                    copies = buffer.ndim < 2 or xp.is_small(buffer) or is_written(buffer)
                    named[place + prefix + name] = buffer.detach().clone() if copies else buffer.detach()
    return named


@functools.lru_cache(1024)
def _is_tensor_type(kind: type) -> bool:
    return issubclass(kind, Tensor) and not issubclass(
        kind, (nn.UninitializedParameter, nn.UninitializedBuffer)
    )


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Tensors that share memory get copies that do."""
    if private.in_transform() and any(map(private.is_wrapped, tensors)):
        return [t.clone() if private.is_wrapped(t) else private.unseen(_copy, t) for t in tensors]
    return private.unseen(_plain_copies, tensors)


def _plain_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    addresses = xp.addresses(tensors)
    if len(set(addresses)) == len(addresses):
        return list(map(_copy, tensors))
    wholes: dict[int, Tensor] = {}
    copies = []
    for tensor, at in zip(tensors, addresses, strict=True):
        if addresses.count(at) == 1 or type(tensor) is not Tensor:
            copies.append(_copy(tensor))
            continue
        if at not in wholes:
            wholes[at] = _copy(tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()))
        place = wholes[at].untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        copies.append(tensor.new_empty(0).set_(*place).data)
    return copies


def _copy(tensor: Tensor) -> Tensor:
    """A large tensor's memory is copied only if either is written to."""
    copy = tensor.clone() if tensor.numel() < xp.SMALL else private.copy_on_write(tensor)
    if attributes := vars(tensor):
        vars(copy).update(attributes | vars(copy))
    return copy


def _restorer(tensors: Sequence[Tensor]) -> Callable[[], None]:
    """A function that restores the tensors' values, memory and versions, so that no graph sees a change."""
    memories = [tensor.data for tensor in tensors]
    values, versions = list(map(_copy, memories)), list(map(private.version, tensors))

    def restore() -> None:
        for tensor, memory, value in zip(tensors, memories, values, strict=True):
            is_strided = memory.layout is torch.strided
            is_expanded = is_strided and 0 in memory.stride() and memory.numel() > 1
            if not (memory.is_inference() or is_expanded or private.is_still_shared(memory, value)):
                memory.copy_(value)
            if not (is_strided and (memory.is_meta or private.is_tracing() or tensor.is_set_to(memory))):
                tensor.data = memory
        private.set_versions(tensors, versions)

    return functools.partial(private.unseen, restore)


def _put_back(
    full: Sequence[Table],
    saved: Sequence[dict[Any, Any]],
    empty: Sequence[Table],
    swapped: Mapping[int, tuple[Tensor, Tensor]],
) -> bool:
    """No table is ever emptied on the way, since another thread may be running the module."""
    now, before = chain.from_iterable(map(_values, full)), chain.from_iterable(map(dict.values, saved))
    filled, changed = list(filter(None, empty)), False
    if list(map(len, full)) != list(map(len, saved)) or not all(map(operator.is_, now, before)):
        for table, old in zip(full, saved, strict=True):
            if len(table) == len(old) and all(map(operator.is_, table.values(), old.values())):
                continue
            for key in [key for key in table.keys() if key not in old]:  # noqa: SIM118 (TorchScript's)
                changed = True
                del table[key]
            for key, value in old.items():
                if key not in table or table[key] is not value:
                    is_ours = key in table and swapped.get(id(table[key]), (None, None))[1] is value
                    changed |= not ((is_ours and value is not None) or key in private.RNN_CACHES)
                    table[key] = value
    for table in filled:
        table.clear()
    return changed or bool(filled)


_values = operator.methodcaller("values")


def _withdraw(table: Table, key: object, value: object, old: Mapping[object, object]) -> None:
    if key in table and table[key] is value:
        if old:
            table[key] = old[key]
        else:
            del table[key]


def _refill(box: Any, old: list[object]) -> bool:
    now = contents(box)
    if len(now) == len(old) and all(map(operator.is_, now, old)):
        return False
    box.clear()
    if isinstance(box, dict):
        for key, value in zip(old[: len(old) // 2], old[len(old) // 2 :], strict=True):
            box[key] = value
    else:
        (box.extend if isinstance(box, list) else box.update)(old)
    return True


def _cut_back(box: list[object], length: int) -> bool:
    has_grown = len(box) > length
    del box[length:]
    return has_grown
