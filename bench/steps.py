"""R1 alone and a whole step, in float32, on the published architectures and their thin twins."""

import copy
import dataclasses
import functools
import statistics
from collections.abc import Iterator

from bench.flops import flops
from bench.harness import Ratio, Settings, Workload, check_agreement, print_table
from bench.jobs import JOBS
from bench.published import PUBLISHED, THIN
from purepen._cli.measure import peak_bytes

Speeds = dict[str, dict[str, Ratio]]
"""By workload, and then by column."""


def run(settings: Settings) -> Speeds:
    speeds: Speeds = {}
    for title, names in (("Published architectures", PUBLISHED), ("The host's time", THIN)):
        print_table(title, _rows(settings, settings.among(*names), speeds))
    return speeds


def _rows(settings: Settings, names: list[str], speeds: Speeds) -> Iterator[dict[str, object]]:
    row: dict[str, object] = {}
    for name in names:
        row = {"workload": name, **_measure(settings, name, "step"), **_measure(settings, name, "R1")}
        speeds[name] = {column: cell for column, cell in row.items() if isinstance(cell, Ratio)}
        yield row
    if names:
        medians = {column: [speeds[name][column].median for name in names] for column in speeds[names[0]]}
        means = {column: f"{statistics.geometric_mean(found):.2f}" for column, found in medians.items()}
        yield {**dict.fromkeys(row, ""), "workload": "geometric mean", **means}


def _measure(settings: Settings, name: str, job: str) -> dict[str, object]:
    work, (by_hand, ours) = Workload.named(name, settings.device), JOBS[job]
    jobs = {"by hand": by_hand, "speed": ours}
    if name in THIN or job == "step":
        jobs["compiled"] = functools.partial(ours, compile=True)  # type: ignore[call-arg]
    steps = {}
    for contender, loss in jobs.items():
        own = dataclasses.replace(
            work, critic=copy.deepcopy(work.critic)
        )  # by hand, a pass advances its state
        steps[contender] = own.step(functools.partial(loss, own))
    check_agreement(name, {contender: step() for contender, step in steps.items()})
    times = settings.time(dict(steps))
    theirs = times.pop("by hand")
    cells: dict[str, object] = {"by hand": f"{statistics.median(theirs) * 1e3:.1f} ms"}
    cells |= {contender: Ratio.of(theirs, seconds) for contender, seconds in times.items()}
    if name in PUBLISHED:
        peak, own_peak = (peak_bytes(step, settings.device) for step in (steps["by hand"], steps["speed"]))
        cells["memory"] = f"{own_peak / peak:.2f}"
        cells["FLOPs"] = f"{flops(steps['speed']) / flops(steps['by hand']):.2f}"
    return {f"{job} {column}": cell for column, cell in cells.items()}
