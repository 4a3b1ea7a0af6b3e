"""How a case is declared. Related calls share one, because compiling is what takes time."""

from collections.abc import Callable
from typing import NamedTuple

import torch

aten = torch.ops.aten
INF = float("inf")


class Case(NamedTuple):
    fn: Callable
    data: tuple
    """For each input, the shape to draw or a list of exact values."""
    reference: Callable | None

    def inputs(self) -> list[torch.Tensor]:
        torch.manual_seed(0)
        make = {tuple: torch.randn, list: torch.tensor}
        return [make[type(each)](each, dtype=torch.float64, requires_grad=True) for each in self.data]


CASES: dict[str, Case] = {}
NUMERICAL = "finite differences of torch's gradient"


def case(*data, reference=None):
    def register(fn):
        CASES[fn.__name__] = Case(fn, data, reference)
        return fn

    return register


def rows(*results):
    """One output of many that have one shape, which is quicker to compile than many outputs."""
    return torch.stack(results)


def flat(*results):
    return torch.cat([result.flatten() for result in results])


KINKS = [-3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 3.0, 6.0, -4.2, 0.3, 1.7, 25.0]
TIES = [[1.0, 2.0, 2.0, -2.0], [0.0, 0.0, 0.0, 0.0], [2.0, -2.0, -2.0, 1.0]]
INDEX = torch.tensor([[2, 0, 1], [1, 2, 0]])
