"""CUDA's hardswish and weight norm round a factor to float32, so float64 is compared on their formulas."""

import contextlib
import functools

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

FORMULAS = {
    F.hardswish: lambda x, inplace=False: x * F.relu6(x + 3) / 6,
    torch._weight_norm: lambda v, g, dim=0: v * (g / torch.norm_except_dim(v, 2, dim)),
}


class _SpelledOut(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_spelled = func in FORMULAS and args[0].dtype == torch.float64
        return (FORMULAS[func] if is_spelled else func)(*args, **(kwargs or {}))


@functools.cache
def _kernels_round(device):
    one = torch.ones(1, 2, dtype=torch.float64, device=device)
    pairs = (F.hardswish, [one]), (torch._weight_norm, [one, one[:, :1]])
    return any((op(*args) - FORMULAS[op](*args)).abs().max() > 1e-12 for op, args in pairs)


def exact_kernels(device):
    return _SpelledOut() if _kernels_round(device) else contextlib.nullcontext()
