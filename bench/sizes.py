"""The settings that people train with, at a batch that leaves a GPU idle and one that fills it."""

import contextlib
import copy
import functools
import itertools
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bench.critics import CRITICS
from bench.harness import AGREEMENT, Ratio, Settings, Workload, distance, print_table
from bench.jobs import JOBS, Job
from bench.published import PUBLISHED
from purepen._cli.measure import peak_bytes

ROWS = [
    *((name, job) for job in ("step", "R1") for name in PUBLISHED),
    *((name, "WGAN-GP") for name in CRITICS),
]
"""The most telling first, since a run may be cut short."""
CAPTURED_COMPILED = "periods"
"""One workload alone, since compiling takes most of a minute."""


def run(settings: Settings, dtypes: list[torch.dtype]) -> None:
    for times, dtype in itertools.product(dict.fromkeys((1, settings.scale)), dtypes):
        title = "bfloat16 autocast" if dtype == torch.bfloat16 else "float32"
        rows = (
            {"workload": name, "job": job, **_measure(settings, name, times, JOBS[job], dtype)}
            for name, job in ROWS
            if name in settings.workloads
        )
        print_table(f"Training settings: {title}" + f", {times} times the batch" * (times > 1), rows)


def _measure(
    settings: Settings, name: str, times: int, jobs: tuple[Job, Job], dtype: torch.dtype
) -> dict[str, object]:
    work = Workload.named(name, settings.device, times)

    def step(job: Job, dtype: torch.dtype) -> Callable[[], list[Tensor]]:
        own = copy.copy(work)
        own.critic = copy.deepcopy(work.critic)  # by hand, a pass advances a spectral norm

        def loss() -> Tensor:
            with torch.autocast(settings.device.type, torch.bfloat16, dtype == torch.bfloat16, False):
                return job(own)

        return own.step(loss)

    truth = step(jobs[0], torch.float32)()
    steps = {"by hand": step(jobs[0], dtype), "purepen": step(jobs[1], dtype)}
    with _tf32():
        theirs, ours = (distance(step()[1:], truth[1:]) for step in steps.values())
        if not ours <= max(AGREEMENT, 3 * theirs):
            raise SystemExit(f"On {name}, purepen is {ours:.1e} from float32 and the textbook {theirs:.1e}.")
        seconds = settings.time(dict(steps))
        cells: dict[str, object] = {
            "by hand": f"{statistics.median(seconds['by hand']) * 1e3:.1f} ms",
            "speed": Ratio.of(seconds["by hand"], seconds["purepen"]),
        }
        if times == settings.scale:
            theirs, ours = (peak_bytes(step, settings.device) for step in steps.values())
            cells["memory"] = f"{ours / theirs:.2f} of {theirs / 2**20:,.0f} MiB"
        if times == 1 and settings.device.type == "cuda":
            graphs = [_captured(step(job, dtype)) for job in jobs]
            seconds = settings.time({"by hand": graphs[0].replay, "purepen": graphs[1].replay})
            cells["both in CUDA graphs"] = f"{Ratio.of(seconds['by hand'], seconds['purepen']).median:.2f}"
            cells["and compile=True"] = ""
            if name == CAPTURED_COMPILED and dtype == torch.bfloat16:
                compiled = _captured(step(functools.partial(jobs[1], compile=True), dtype))  # type: ignore[call-arg]
                seconds = settings.time({"by hand": graphs[0].replay, "purepen": compiled.replay})
                cells["and compile=True"] = f"{Ratio.of(seconds['by hand'], seconds['purepen']).median:.2f}"
    return cells


@contextlib.contextmanager
def _tf32() -> Iterator[None]:
    """torch's default for cuDNN, which the other sections turn off."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, True
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _captured(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    graph.step = step  # type: ignore[attr-defined]  # it owns the memory that the graph reads
    return graph
