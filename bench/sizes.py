"""The settings that people train with: full-size critics, bfloat16, TF32 and CUDA graphs."""

import contextlib
import dataclasses
import gc
from collections.abc import Iterator

import torch
from torch import Tensor

from bench.full_size import FULL_SIZE
from bench.harness import AGREEMENT, GradientStep, Settings, Workload, distance, milliseconds, print_table
from bench.jobs import JOBS, Job
from bench.peer import OVER_PEER, against_the_peer, compiled_by_torch, like_the_peer
from purepen._cli.measure import Step, peak_bytes

ROUNDS = 3
"""The least number, since a full-size step can take seconds."""
IN_BFLOAT16 = ("patch_bn", "step"), ("patch_bn", "R1"), ("resnet_gn", "WGAN-GP")


def run(settings: Settings) -> None:
    """On a CPU this is a rehearsal, on small data in float32."""
    title = "Full size" if settings.device.type == "cuda" else "Full size: a rehearsal on small data"
    print_table(title, (_row(settings, name) for name in settings.among(*FULL_SIZE)))


def bfloat16(settings: Settings) -> None:
    def row(name: str, job: str) -> dict[str, object]:
        work = dataclasses.replace(Workload.named(name, settings.device), half=True)
        cells = _measure(dataclasses.replace(settings, compile=False), name, JOBS[job], work)
        return {"workload": name, "job": job, **cells}

    print_table("bfloat16 autocast", (row(name, job) for name, job in IN_BFLOAT16 if settings.among(name)))


def _row(settings: Settings, name: str) -> dict[str, object]:
    size, on_gpu = FULL_SIZE[name], settings.device.type == "cuda"

    def workload(shape: tuple[int, ...]) -> Workload:
        return dataclasses.replace(Workload.named(name, settings.device, shape), half=size.half and on_gpu)

    job, work = JOBS[size.job], workload(size.shape if on_gpu else size.small)
    with _tf32(True):
        try:
            cells = _measure(settings, name, job, work)
        except _TooLargeByHand:
            cells = {}
        if not cells:  # past the handler, whose traceback holds the failed step's tensors
            gc.collect()
            small = workload(size.small)
            _check(name, job.ours(small), *_truth_and_bound(job, small))
            ours = job.ours(work)
            cells = {
                "by hand": "out of memory",
                "speed": milliseconds(settings.time({"purepen": ours}, ROUNDS)["purepen"]),
                "memory": f"{peak_bytes(ours, settings.device) / 2**20:,.0f} MiB",
            }
    columns = ["by hand", "speed", *["compiled", "torch.compile", OVER_PEER] * settings.compile, "memory"]
    columns += ["both in CUDA graphs"] * on_gpu
    return {"workload": name, "job": size.job} | {column: cells.get(column, "") for column in columns}


def _measure(settings: Settings, name: str, job: Job, work: Workload) -> dict[str, object]:
    truth, bound = _truth_and_bound(job, work)
    by_hand, ours, peer = job.by_hand(work), {"speed": job.ours(work)}, {}
    if settings.compile:
        peer["torch.compile"] = compiled_by_torch(job, work, truth, bound)
        ours["compiled"] = job.ours(work, compile=like_the_peer(work))
    for step in ours.values():
        for _ in range(3):  # the third call is the first that replays a CUDA graph
            _check(name, step, truth, bound)
    cells = settings.speeds({"by hand": by_hand, **ours, **peer}, ROUNDS)
    if peer:
        cells[OVER_PEER] = against_the_peer(settings, ours["compiled"], *peer.values())
    theirs, own = (peak_bytes(step, settings.device) for step in (by_hand, ours["speed"]))
    cells["memory"] = f"{own / theirs:.2f} of {theirs / 2**20:,.0f} MiB"
    # torch's checkpoint reads the generator's state, which a capture may forbid.
    if work.real.is_cuda and not getattr(work.critic, "checkpoints", False):
        graphs = {"by hand": _captured(by_hand), "speed": _captured(ours["speed"])}
        cells["both in CUDA graphs"] = settings.speeds(graphs, ROUNDS)["speed"]
    return cells


class _TooLargeByHand(Exception):
    pass


def _truth_and_bound(job: Job, work: Workload) -> tuple[list[Tensor], float]:
    """The hand-written results in full float32, and how far from them a contender's gradient may be."""
    try:
        with _tf32(False):
            truth = job.by_hand(dataclasses.replace(work, half=False))()
        return truth, max(AGREEMENT, 3 * distance(job.by_hand(work)()[1:], truth[1:]))
    except torch.OutOfMemoryError as error:
        raise _TooLargeByHand from error


def _check(name: str, step: GradientStep, truth: list[Tensor], bound: float) -> None:
    if not (error := distance(step()[1:], truth[1:])) <= bound:
        raise SystemExit(
            f"On {name}, purepen is {error:.1e} from float32, past {bound:.1e}; nothing was timed."
        )


@contextlib.contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """cuDNN's TF32 is on by default in torch, and off in the other sections."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, allowed
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _captured(step: Step) -> Step:
    """The replay of a CUDA graph, which is valid while `step` holds the tensors that it reads."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay
