"""R1 alone and a whole step, in float32, on the published architectures and their thin twins."""

import statistics
from collections.abc import Iterator

import purepen
from bench.flops import flops
from bench.harness import Ratio, Settings, Workload, check_agreement, print_table
from bench.jobs import JOBS
from bench.peer import OVER_PEER, against_the_peer, compiled_by_torch, like_the_peer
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
        whole = [column for column in row if all(column in speeds[name] for name in names)]
        medians = {column: [speeds[name][column].median for name in names] for column in whole}
        means = {column: f"{statistics.geometric_mean(found):.2f}" for column, found in medians.items()}
        yield {**dict.fromkeys(row, ""), "workload": "geometric mean", **means}


def _measure(settings: Settings, name: str, title: str) -> dict[str, object]:
    work, job = Workload.named(name, settings.device), JOBS[title]
    steps, peer = {"by hand": job.by_hand(work), "speed": job.ours(work)}, {}
    steps["autograd.grad"] = job.by_hand(work, purepen.autograd.grad)
    if settings.compile:
        peer["torch.compile"] = compiled_by_torch(job, work, job.by_hand(work)())
        steps["compiled"] = job.ours(work, compile=like_the_peer(work))
    check_agreement(name, {contender: step() for contender, step in steps.items()})
    cells = settings.speeds({**steps, **peer})
    if peer:
        cells[OVER_PEER] = against_the_peer(settings, steps["compiled"], *peer.values())
    if name in PUBLISHED:
        peak, own_peak = (peak_bytes(step, settings.device) for step in (steps["by hand"], steps["speed"]))
        cells["memory"] = f"{own_peak / peak:.2f}"
        cells["FLOPs"] = f"{flops(steps['speed']) / flops(steps['by hand']):.2f}"
    return {f"{title} {column}": cell for column, cell in cells.items()}
