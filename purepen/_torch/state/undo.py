"""Take back what some ops wrote to tensors that existed before them."""

import functools
from collections.abc import Hashable

import torch
from torch import Tensor

from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.compat import trees
from purepen._torch.compat.kernels import KernelMode, written_by
from purepen._torch.state.snapshot import Snapshot


class UndoLog(KernelMode):
    """Saves each tensor before a kernel first overwrites it, unless a kernel under this mode made it.

    Attributes:
        written: The tensors that were saved.
        may_have_drawn: Whether a kernel ran that can draw from a generator.
    """

    def __init__(self) -> None:
        self._made, self._snapshot = set[int](), Snapshot()
        self.written: dict[Hashable, Tensor] = {}
        self.may_have_drawn = False

    def __torch_dispatch__(
        self, kernel: Argument, types: object, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Argument:
        self.may_have_drawn = self.may_have_drawn or _may_draw(kernel)
        for target in trees.tensors(written_by(kernel, args, kwargs or {})):
            if xp.address(target) not in self._made:
                self.save(target, xp.view_of_memory(target))
        result, known = kernel(*args, **kwargs or {}), xp.addresses(trees.tensors((args, kwargs)))
        self._made |= set(xp.addresses(trees.tensors(result))).difference(known)
        return result

    def save(self, tensor: Tensor, key: Hashable) -> None:
        if key not in self.written:
            self._snapshot.save_values([tensor])
            self.written[key] = tensor

    def undo(self) -> None:
        self._snapshot.restore()


@functools.lru_cache(1024)
def _may_draw(kernel: Argument) -> bool:
    return kernel.namespace != "aten" or torch.Tag.nondeterministic_seeded in kernel.tags
