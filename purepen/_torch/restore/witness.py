"""For a pass that is ours and not the user's: take back what it does to tensors outside the critic."""

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument
from purepen._torch.compat import private
from purepen._torch.draws import may_draw
from purepen._torch.restore.writes import writes_first_operand

_DATA = vars(Tensor.__base__)["data"].__get__
_TO_PYTHON = frozenset(("item", "tolist", "numpy", "__float__", "__int__", "__array__", "__dlpack__"))


class Witness(TorchFunctionMode):
    """Notes each write to memory that the pass did not allocate, and follows what is computed from `data`."""

    def __init__(self, data: Iterable[Tensor] = ()) -> None:
        self._given = set(map(id, data))
        self._derived: dict[int, weakref.ref[Tensor]] = {}
        self._allocated: set[int] = set()
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._was_read = self.drew = False

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[type],
        args: Sequence[Argument] = (),
        kwargs: dict[str, Argument] | None = None,
    ) -> Argument:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").partition(".")[0]
        if func == private.reset_hooks or (name == "__get__" and func != _DATA):
            return func(*args, **kwargs)
        if (writes := writes_first_operand(name) or kwargs.get("inplace")) or "out" in kwargs:
            for target in _tensors(args[:1] if writes else [kwargs["out"]]):
                if not private.is_wrapped(target) and xp.address(target) not in self._allocated:
                    self._overwritten.append((target.detach(), target.detach().clone()))
        self.drew = self.drew or may_draw(func, args, kwargs)
        operands = _tensors([*args, *kwargs.values()])
        is_derived = any(map(self._is_derived, operands))
        self._was_read |= is_derived and name in _TO_PYTHON
        result = func(*args, **kwargs)
        if new := [made for made in _tensors([result]) if id(made) not in map(id, operands)]:
            self._allocated |= set(map(xp.address, new)).difference(map(xp.address, operands))
            self._derived.update((id(made), weakref.ref(made)) for made in new if is_derived)
        return result

    def undo(self, besides: Iterable[Tensor] = ()) -> None:
        kept = set(map(xp.address, besides))
        with torch.no_grad():
            while self._overwritten:
                target, old = self._overwritten.pop()
                if target.shape == old.shape and xp.address(target) not in kept:
                    target.copy_(old)

    @property
    def leaked(self) -> bool:
        """Once the pass's results are dropped: whether any of its numbers may live on, in Python."""
        return self._was_read or any(reference() is not None for reference in self._derived.values())

    def _is_derived(self, tensor: Tensor) -> bool:
        reference = self._derived.get(id(tensor))
        return id(tensor) in self._given or (reference is not None and reference() is tensor)


def _tensors(values: Sequence[Argument]) -> list[Tensor]:
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in items if isinstance(item, Tensor)]
