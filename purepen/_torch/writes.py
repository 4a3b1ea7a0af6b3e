"""Undo what a critic does to the caller's tensors, such as `weight.data.clamp_()` in its forward pass."""

from collections.abc import Sequence

from torch import Tensor

from purepen._torch import private
from purepen._torch.sources import Sources


class UndoLog:
    """A context manager that puts back what was changed of `tensors`, the stand-ins and `frozen`."""

    def __init__(self, tensors: Sequence[Tensor], sources: Sources | None) -> None:
        self._tensors, self._sources = tensors, sources
        # Copies are not the caller's, and a deferred gradient needs them as the critic left them.
        self._copied = sources is not None and sources.copies
        self.frozen: list[Tensor] = []
        self._values: dict[int, tuple[Tensor, Tensor]] = {}
        self._memories: dict[int, tuple[Tensor, Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._values or self._memories)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        while self._memories:
            tensor, memory = self._memories.popitem()[1]
            tensor.data = memory
        while self._values:
            memory, values = self._values.popitem()[1]
            memory.copy_(values)

    def before_write(self, target: Tensor) -> None:
        """Keep the values of the caller's tensors that share `target`'s storage."""
        with private.unobserved():
            address = _address(target)
            for tensor in (*self.frozen, *(() if self._copied else self._stand_ins())) if address else ():
                if _address(tensor) == address:
                    self._keep_values(tensor)

    def before_rebinding(self, target: Tensor) -> None:
        if not (self._copied and any(target is tensor for tensor in self._stand_ins())):
            with private.unobserved():
                self._memories.setdefault(id(target), (target, target.data))

    def _stand_ins(self) -> list[Tensor]:
        return [*self._tensors, *(self._sources.stand_ins.values() if self._sources else ())]

    def _keep_values(self, tensor: Tensor) -> None:
        if id(tensor) not in self._values:
            self._values[id(tensor)] = tensor.data, tensor.data.clone()


def _address(tensor: Tensor) -> int:
    """Of its storage; 0 if it has none."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0
