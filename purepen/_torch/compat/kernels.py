"""Seeing torch's kernels, beneath autograd and whatever their spelling."""

import functools
from typing import Any, Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode

count_modes, pop_mode = torch._C._len_torch_dispatch_stack, torch._C._pop_torch_dispatch_stack


class KernelMode(TorchDispatchMode):
    """A dispatch mode that neither loads Dynamo, which takes seconds, nor sets flags that threads share."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        pass

    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        pop_mode(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def written_by(kernel: Any, args: Any, kwargs: dict[str, Any]) -> list[object]:
    """The arguments whose values a kernel overwrites."""
    if not _may_write(kernel):
        return []
    info = torch._C._SchemaInfo(kernel._schema)  # it knows of batch norm's writes, unlike the schema
    named = dict(zip((own.name for own in kernel._schema.arguments), args, strict=False), **kwargs)
    info.add_argument_values({name: flag for name, flag in named.items() if type(flag) is bool})
    return [named[name] for name in named if info.is_mutable(name)]


@functools.lru_cache(1024)
def _may_write(kernel: Any) -> bool:
    is_op = isinstance(kernel, torch._ops.OpOverload) and torch.Tag.inplace_view not in kernel.tags
    return is_op and (kernel._schema.is_mutable or "norm" in kernel.name())
