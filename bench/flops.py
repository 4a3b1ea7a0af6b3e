"""Count the arithmetic in convolutions and matrix products."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten


class _Counter(TorchDispatchMode):
    """torch's own counter refuses `autograd.grad`, and overlooks groups in a weight's gradient."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **(kwargs or {})), func.overloadpacket
        if op is aten.convolution_backward:
            g, x, weight, *_, transposed, _, _, wanted = args
            self.total += 2 * sum(wanted[:2]) * (x if transposed else g).numel() * weight[0].numel()
        elif op in flop_registry:
            self.total += flop_registry[op](*args, **(kwargs or {}), out_val=result)
        return result


def flops(step: Callable[[], object]) -> int:
    counter = _Counter()
    with counter:
        step()
    return counter.total
