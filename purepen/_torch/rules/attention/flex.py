"""`flex_attention`, which is a kernel only once compiled, and has one derivative."""

import functools

import torch
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Argument
from purepen._torch.compat import patches
from purepen._torch.compat.features import find
from purepen._torch.derivatives import no_second_derivative
from purepen._torch.rules.rule import Rule

_op = find("ops.higher_order.flex_attention")


def compiled(query: Tensor, *args: Argument) -> Argument:
    """The critic's own `torch.compile` is off during a pass. Inductor's backward kernel needs a GPU."""
    with patches.unheard():
        backend = "eager" if query.is_cpu or query.dtype == torch.float64 else "inductor"
        return _kernel(backend)(query, *args[:6])  # Dynamo finds the rest, the functions' closures


@functools.cache
def _kernel(backend: str) -> Function:
    def attend(*args: Argument) -> Argument:
        return _op(*args)

    return torch.compile(attend, backend=backend, fullgraph=True, dynamic=False)


def refuse(*args: Argument, **kwargs: Argument) -> None:
    raise no_second_derivative("flex_attention")


RULES = [Rule([_op], compiled, "missing", order=1), Rule([_op], refuse, "missing")]
