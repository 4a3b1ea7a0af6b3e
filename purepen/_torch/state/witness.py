"""For a trial of ours, such as a probe with NaNs: note what it does to tensors, and take that back."""

import weakref
from collections.abc import Container, Hashable, Iterable, Sequence

from torch import Tensor
from torch.overrides import TorchFunctionMode

from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument, Arguments, Keywords, given
from purepen._torch.compat import private
from purepen._torch.forward import statistics
from purepen._torch.random.draws import is_foreign, may_draw
from purepen._torch.state.snapshot import Snapshot

_DATA = vars(Tensor.__base__)["data"]
_TO_PYTHON = frozenset(("item", "tolist", "numpy", "__float__", "__int__", "__array__", "__dlpack__"))


class Witness(TorchFunctionMode):
    """Notes each write to memory that the trial did not allocate, and follows what is computed from `data`.

    Args:
        within: The addresses of the only memory that matters, if those are known.

    Attributes:
        written: The tensors that it saw overwritten, or given other memory.
    """

    def __init__(self, data: Iterable[Tensor] = (), within: Container[int] | None = None) -> None:
        self._given, self._within = set(map(id, data)), within
        self._derived: dict[int, weakref.ref[Tensor]] = {}
        self._allocated: set[int] = set()
        self._snapshot = Snapshot()
        self.written: dict[Hashable, Tensor] = {}
        self._was_read = self.drew = False

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Argument] = (),
        kwargs: dict[str, Argument] | None = None,
    ) -> Argument:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        if func == private.reset_hooks or (name == "__get__" and func != _DATA.__get__):
            return func(*args, **kwargs)
        operands = _tensors([*args, *kwargs.values()])
        if func == _DATA.__set__:
            self._save(id(args[0]), args[0])
        elif func in statistics.NORMS:
            self._before_writes(statistics.updated(func, args, kwargs))
        elif is_foreign(func):  # code that we cannot see
            self._before_writes([t for t in operands if not t.requires_grad and xp.is_small(t)])
        else:
            self._before_writes(targets(func, args, kwargs))
        self.drew = self.drew or may_draw(func, args, kwargs)
        is_derived = any(map(self._is_derived, operands))
        self._was_read |= is_derived and name in _TO_PYTHON
        result = func(*args, **kwargs)
        if new := [made for made in _tensors([result]) if id(made) not in map(id, operands)]:
            self._allocated |= set(map(xp.address, new)).difference(map(xp.address, operands))
            self._derived.update((id(made), weakref.ref(made)) for made in new if is_derived)
        return result

    def undo(self) -> None:
        self._snapshot.restore()

    @property
    def leaked(self) -> bool:
        """Once the trial's results are dropped: whether any of its numbers may live on, in Python."""
        return self._was_read or any(reference() is not None for reference in self._derived.values())

    def _before_writes(self, tensors: Iterable[Tensor]) -> None:
        for tensor in map(private.plain, tensors):
            if xp.address(tensor) not in self._allocated:
                self._save(xp.view_of_memory(tensor), tensor)

    def _save(self, key: Hashable, tensor: Tensor) -> None:
        if key not in self.written and (self._within is None or xp.address(tensor) in self._within):
            self._snapshot.save_values([tensor])
            self.written[key] = tensor

    def _is_derived(self, tensor: Tensor) -> bool:
        reference = self._derived.get(id(tensor))
        return id(tensor) in self._given or (reference is not None and reference() is tensor)


def targets(func: Function, args: Arguments, kwargs: Keywords) -> list[Tensor]:
    """The tensors that an op overwrites, going by its name and keywords."""
    if _writes_first_operand(getattr(func, "__name__", "").partition(".")[0]) or kwargs.get("inplace"):
        return _tensors([given(args, kwargs, 0, "tensor")])
    if kwargs.get("max_norm") is not None:  # an embedding's
        return _tensors([given(args, kwargs, 1, "weight")])
    return _tensors([kwargs["out"]]) if "out" in kwargs else []


def _writes_first_operand(name: str) -> bool:
    if name in ("__int__", "__index__", "__iter__", "__invert__", "requires_grad_"):
        return False
    return name == "__setitem__" or (name[-1:] == "_" and (name[-2:] != "__" or name[:3] == "__i"))


def _tensors(values: Sequence[Argument]) -> list[Tensor]:
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in items if isinstance(item, Tensor)]
