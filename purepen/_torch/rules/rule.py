"""What a rule is."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from purepen._core.options import Function

Reason = Literal["missing", "nan", "vmap", "speed"]
"""Why torch's own op will not do: a derivative is missing or wrong, it is NaN at some point, `vmap` refuses
the op or loops over it, or it is slow."""


class Rule(NamedTuple):
    """A replacement with an op's arguments, value and first derivative.

    It returns `NotImplemented` to leave a call to torch: where the op is already right, where the rule does
    not apply, and where torch would reject the arguments.

    Attributes:
        ops: Each spelling that `__torch_function__` receives. None stands for one that this torch lacks.
        order: The lowest derivative that needs the rule.
        pays: From the op's arguments, whether the rule saves more time than its own Python takes.
        prunes: Whether it keeps zeros out of the forward graph, which pays unless a loss enters that anyway.
        is_flat: Whether torch's own op would send zeros to its input in the second backward pass.
        kernels: The ATen ops that it calls by name. Without one of them, the rule is left out.
    """

    ops: Sequence[Function | None]
    replacement: Function
    reason: Reason
    order: int = 2
    pays: Function | None = None
    kernels: Sequence[str] = ()
    prunes: bool = False
    is_flat: bool = False
