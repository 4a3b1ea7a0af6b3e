"""See which kernels run."""

from torch.utils._python_dispatch import TorchDispatchMode


class Spy(TorchDispatchMode):
    """`calls` holds the name and the arguments of each ATen op, views aside."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view:
            self.calls.append((op.overloadpacket.__name__, args))
        return op(*args, **(kwargs or {}))

    def names(self, *parts):
        """The ops that have any of `parts` in their name."""
        return {name for name, _ in self.calls if any(part in name for part in parts)}
