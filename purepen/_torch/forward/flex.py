"""`flex_attention`, which is a kernel only once compiled, and has one derivative."""

import functools

import torch
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Argument
from purepen._torch.functions.checks import no_second_derivative


def compiled(query: Tensor, *args: Argument) -> Argument:
    """The critic's own `torch.compile` is off during a pass. Inductor's backward kernel needs a GPU."""
    with torch.compiler.set_stance("default"):
        backend = "eager" if query.is_cpu or query.dtype == torch.float64 else "inductor"
        return _kernel(backend)(query, *args[:6])  # Dynamo finds the rest, the functions' closures


@functools.cache
def _kernel(backend: str) -> Function:
    def attend(*args: Argument) -> Argument:
        return torch.ops.higher_order.flex_attention(*args)

    return torch.compile(attend, backend=backend, fullgraph=True, dynamic=False)


def refuse() -> None:
    raise no_second_derivative("flex_attention")
