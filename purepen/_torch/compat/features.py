"""Ask what this torch has. Its version number cannot tell: builds from source lie between releases."""

import operator
from typing import Any

import torch


def find(path: str, fallback: Any = None) -> Any:
    """`torch.<path>`, or `fallback` on a torch that lacks it.

    >>> find("linalg.norm") is torch.linalg.norm, find("linalg.absent", 0)
    (True, 0)
    """
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback
