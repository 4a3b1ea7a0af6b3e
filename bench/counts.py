"""Python calls and kernels in one step. Unlike times, these do not vary between runs."""

import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from bench.harness import Settings, Workload, print_table
from bench.jobs import JOBS
from bench.published import PUBLISHED, THIN
from purepen._cli.measure import Step


class _Kernels(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.counts[func.overloadpacket.__name__] += not func.is_view
        return func(*args, **(kwargs or {}))


def kernels_by_name(step: Step) -> Counter[str]:
    """ATen ops, but for views."""
    counter = _Kernels()
    with counter:
        step()
    return counter.counts


def kernels(step: Step) -> int:
    return kernels_by_name(step).total()


def attention_kernels(step: Step) -> tuple[int, int]:
    """How often one of torch's fused kernels runs forward, and backward."""
    fused = {name: n for name, n in kernels_by_name(step).items() if name.startswith("_scaled_dot_product")}
    backward = sum(n for name, n in fused.items() if name.endswith("backward"))
    return sum(fused.values()) - backward, backward


def python_calls(step: Step) -> int:
    events = list[str]()
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        step()
    finally:
        sys.setprofile(None)
    return events.count("call")


def run(settings: Settings) -> None:
    rows = []
    for name in settings.among(*PUBLISHED, *THIN, "tiny"):
        work, row = Workload.named(name, settings.device), {"workload": name}
        for job in ("step", "R1"):
            steps = JOBS[job].by_hand(work), JOBS[job].ours(work)
            for title, count in (("kernels", kernels), ("Python calls", python_calls)):
                by_hand, ours = map(count, steps)
                row[f"{job}: {title}"] = f"{ours:,} / {by_hand:,}"
        rows.append(row)
    print_table("Counts: purepen's / by hand", rows)
