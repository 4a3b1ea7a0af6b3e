"""Batch norm in training mode, from any library, is a sum over the batch made in code of that name."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from types import CodeType

from purepen._core.errors import warn

NAME = re.compile(r"batch_?(re)?norm", re.IGNORECASE)
_OURS = str(Path(__file__).parents[1] / "_")


def is_on_stack(stack: Iterable[CodeType]) -> bool:
    """Whether a batch norm is in the critic's part of a stack, innermost first, between two parts of ours."""
    rest = itertools.dropwhile(_is_ours, stack)
    own = itertools.takewhile(lambda code: not _is_ours(code), rest)
    return any(NAME.search(code.co_qualname.rpartition("<locals>")[2]) for code in own)


def _is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS)


def warn_batch_norm() -> None:
    warn(
        "The critic uses batch norm in training mode, so a sample's score depends on the rest of its batch. "
        'method="batch" penalises the gradient of the summed scores, as published code does; method="vmap" '
        "normalises each sample alone. Layer, group or instance norm has no such ambiguity."
    )
