"""Undo what a critic does to the caller's tensors, such as `weight.data.clamp_()` in its forward pass."""

from collections.abc import Iterable

from torch import Tensor

from purepen._torch import private


class UndoLog:
    """A context manager that puts back everything it was told of."""

    def __init__(self) -> None:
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

    def keep_memory(self, tensor: Tensor) -> None:
        with private.unobserved():
            self._memories.setdefault(id(tensor), (tensor, tensor.data))

    def keep_values(self, tensor: Tensor) -> None:
        if id(tensor) not in self._values:
            with private.unobserved():
                self._values[id(tensor)] = tensor.data, tensor.data.clone()

    def keep_overlapping(self, target: Tensor, protected: Iterable[Tensor]) -> None:
        """Keep the values of those of `protected` that writing to `target` may change."""
        with private.unobserved():
            address = _address(target)
            for tensor in protected if address else ():
                if _address(tensor) == address:
                    self.keep_values(tensor)


def _address(tensor: Tensor) -> int:
    """Of its storage; 0 if it has none."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0
