"""What every section of the benchmark does: set up a workload, check agreement, time, and print."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bench.critics import CRITICS, Block
from bench.full_size import FULL_SIZE
from bench.published import CLASSES, PUBLISHED, THIN, Projection
from purepen._cli.measure import Step, interleaved

# float32, through two backward passes, with the odd activation rounded to the other side of its kink.
AGREEMENT = 1e-3
WORKLOADS = CRITICS | PUBLISHED | THIN | {name: (row.make, row.shape) for name, row in FULL_SIZE.items()}

GradientStep = Callable[[], list[Tensor]]
"""A step that returns the value, and then every parameter's gradient."""


@dataclasses.dataclass
class Settings:
    device: torch.device
    seconds: float
    workloads: Sequence[str]
    steps: int
    compile: bool

    def among(self, *names: str) -> list[str]:
        return [name for name in names if name in self.workloads]

    def time(self, steps: Mapping[str, Step], rounds: int = 5) -> dict[str, list[float]]:
        return interleaved(dict(steps), device=self.device, seconds=self.seconds, least_rounds=rounds)

    def speeds(self, contenders: Mapping[str, Step | str], rounds: int = 5) -> dict[str, object]:
        """The first contender's time, and the others' speeds. A string says why there is no step to time."""
        times = self.time({name: step for name, step in contenders.items() if callable(step)}, rounds)
        first, *others = contenders
        return {first: milliseconds(times[first])} | {
            name: Ratio.of(times[first], times[name]) if name in times else contenders[name]
            for name in others
        }


@dataclasses.dataclass
class Workload:
    critic: nn.Module
    real: Tensor
    fake: Tensor
    alpha: Tensor
    args: tuple[Tensor, ...]
    half: bool = False
    """Whether the jobs run under bfloat16 autocast."""

    @staticmethod
    def named(name: str, device: torch.device, shape: Sequence[int] | None = None) -> "Workload":
        torch.manual_seed(0)
        make, usual = WORKLOADS[name]
        real, fake = torch.randn(2, *(shape or usual), device=device)
        critic, alpha = make().to(device), torch.rand(len(real), device=device)
        args = (torch.randint(CLASSES, alpha.shape, device=device),) if isinstance(critic, Projection) else ()
        return Workload(critic, real, fake, alpha, args)

    @functools.cached_property
    def attends(self) -> bool:
        return any(isinstance(module, nn.MultiheadAttention | Block) for module in self.critic.modules())

    def step(self, loss: Callable[[], Tensor]) -> GradientStep:
        parameters = list(self.critic.parameters())

        def step() -> list[Tensor]:
            value = loss()
            value.backward()
            results = [value.detach()]
            for parameter in parameters:
                results.append(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
                parameter.grad = None
            return results

        return step


class Ratio(NamedTuple):
    """Of the rounds' ratios: the median and the quartiles."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(numerators: Sequence[float], denominators: Sequence[float]) -> "Ratio":
        ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        return Ratio(median, low, high)

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


def milliseconds(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds) * 1e3:,.1f} ms"


def distance(arrays: Sequence[Any], reference: Sequence[Any]) -> float:
    """The relative distance, with each side's arrays as one vector."""
    ours, theirs = (
        torch.cat([(a if isinstance(a, Tensor) else torch.tensor(np.asarray(a))).flatten() for a in side])
        for side in (arrays, reference)
    )
    return float(((ours.to(theirs) - theirs).square().sum() / theirs.square().sum()).sqrt())


def check_agreement(workload: str, results: Mapping[str, Sequence[Any]]) -> None:
    """Each contender's first array, and the rest as one vector, against the first contender's."""
    (reference_name, reference), *others = results.items()
    for name, arrays in others:
        for part in (slice(1), slice(1, None)):
            if not (error := distance(arrays[part], reference[part])) <= AGREEMENT:
                raise SystemExit(
                    f"On {workload}, {name} differs from {reference_name} by {error:.1e}; nothing was timed."
                )


def print_table(title: str, rows: Iterable[Mapping[str, object]]) -> None:
    """In Markdown, as the manual holds it. Each row is printed as soon as it is known."""

    def print_line(cells: Iterable[object]) -> None:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    for number, row in enumerate(rows):
        if not number:
            print(f"\n### {title}\n")
            print_line(row)
            print_line("---" for _ in row)
        print_line(row.values())
