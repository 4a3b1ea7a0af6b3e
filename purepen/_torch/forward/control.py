"""torch's control-flow operators, as the Python that they stand for.

Their own derivatives trace their functions, and the second is missing or silently wrong.
"""

import torch
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Argument, Arguments
from purepen._torch.compat.private import pytree


def cond(
    predicate: Argument, if_true: Function, if_false: Function, operands: Arguments, **_: object
) -> Argument:
    return (if_true if predicate else if_false)(*operands)


def while_loop(
    goes_on: Function, body: Function, carried: Arguments, others: Arguments, **_: object
) -> Argument:
    while goes_on(*carried, *others):
        carried = body(*carried, *others)
    return tuple(carried)


def map_rows(body: Function, mapped: Arguments, others: Arguments, **_: object) -> Argument:
    rows = [body(*row, *others) for row in zip(*(tensor.unbind() for tensor in mapped), strict=True)]
    return pytree.tree_map(_stacked, *rows)


def scan(
    body: Function, carried: Arguments, mapped: Arguments, additional_inputs: Arguments, **_: object
) -> Argument:
    rows = []
    for row in zip(*(tensor.unbind() for tensor in mapped), strict=True):
        results = pytree.tree_leaves(body(*carried, *row, *additional_inputs))
        carried, outputs = results[: len(carried)], results[len(carried) :]
        rows.append(outputs)
    return [*carried, *map(_stacked, *rows)]


def _stacked(*rows: Tensor) -> Tensor | None:
    return None if rows[0] is None else torch.stack(rows)


OPERATORS: dict[str, Function] = {"cond": cond, "while_loop": while_loop, "map_impl": map_rows, "scan": scan}
"""The Python for each higher-order operator, by its name."""
