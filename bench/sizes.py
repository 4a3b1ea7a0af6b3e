"""The settings that people train with, at a batch that leaves a GPU idle and one that fills it."""

import contextlib
import copy
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import softplus

import purepen
from bench.critics import CRITICS
from bench.harness import AGREEMENT, Ratio, Settings, Workload, distance, print_table
from bench.published import PUBLISHED, THIN
from purepen._cli.measure import peak_bytes, textbook_penalty

Job = Callable[[Workload], Tensor]


def _r1_r2_by_hand(work: Workload) -> Tensor:
    """The relativistic loss, and both penalties from its forward passes."""
    data = [x.detach().requires_grad_() for x in (work.real, work.fake)]
    real, fake = scores = [work.critic(x, *work.args) for x in data]
    gradients = torch.autograd.grad([score.sum() for score in scores], data, create_graph=True)
    return softplus(fake - real).mean() + sum(g.square().flatten(1).sum(1).mean() for g in gradients)


def _penalty_by_hand(work: Workload, kind: str) -> Tensor:
    return textbook_penalty(
        lambda x: work.critic(x, *work.args),
        *(work.real, work.fake, work.alpha, purepen.Kind.named(kind)),
        attends=work.attends,
    )


def _penalty(work: Workload, kind: str) -> Tensor:
    return purepen.penalty(
        work.critic, None, work.real, work.fake, kind=kind, alpha=work.alpha, args=work.args
    )


def _r1_r2(work: Workload) -> Tensor:
    return purepen.critic_loss(
        work.critic, None, work.real, work.fake, loss="relativistic", kind="r1+r2", args=work.args
    )[0]


JOBS: dict[str, tuple[Job, Job]] = {
    "WGAN-GP": (
        functools.partial(_penalty_by_hand, kind="wgan-gp"),
        functools.partial(_penalty, kind="wgan-gp"),
    ),
    "R1": (functools.partial(_penalty_by_hand, kind="r1"), functools.partial(_penalty, kind="r1")),
    "step": (_r1_r2_by_hand, _r1_r2),
}


def run(settings: Settings, dtype: torch.dtype) -> None:
    title = "bfloat16 autocast" if dtype == torch.bfloat16 else "float32"
    print_table(f"Training settings: {title}", _rows(settings, dtype))


def published(settings: Settings) -> None:
    """R1 alone and a whole step, in float32, on the published architectures and their thin twins."""
    for title, names in (("Published architectures", PUBLISHED), ("The host's time", THIN)):
        print_table(title, _published_rows(settings, settings.among(*names), with_memory=names is PUBLISHED))


def _published_rows(
    settings: Settings, names: list[str], *, with_memory: bool
) -> Iterator[dict[str, object]]:
    medians: dict[str, list[float]] = {"R1": [], "step": []}
    row: dict[str, object] = {}
    for name in names:
        row = {"workload": name}
        for job, found in medians.items():
            cells = _measure(dataclasses.replace(settings, scale=1), name, 1, JOBS[job], torch.float32)
            speed = cells["speed"]
            assert isinstance(speed, Ratio)
            found.append(speed.median)
            row |= {f"{job} by hand": cells["by hand"], f"{job} speed": speed}
            row |= {f"{job} memory": cells["memory"]} if with_memory else {}
        yield row
    if names:
        means = {f"{job} speed": f"{statistics.geometric_mean(found):.2f}" for job, found in medians.items()}
        yield {**dict.fromkeys(row, ""), "workload": "geometric mean", **means}


def _rows(settings: Settings, dtype: torch.dtype) -> Iterator[dict[str, object]]:
    for name in settings.among(*CRITICS, *PUBLISHED):
        for job in ("R1", "step") if name in PUBLISHED else ("WGAN-GP",):
            row: dict[str, object] = {"workload": name, "job": job}
            for times in dict.fromkeys((1, settings.scale)):
                cells, suffix = _measure(settings, name, times, JOBS[job], dtype), f", ×{times}" * (times > 1)
                row |= {column + suffix: cell for column, cell in cells.items()}
            yield row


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
        elif settings.device.type == "cuda":
            graphs = [_captured(step(job, dtype)) for job in jobs]
            seconds = settings.time({"by hand": graphs[0].replay, "purepen": graphs[1].replay})
            cells["both in CUDA graphs"] = f"{Ratio.of(seconds['by hand'], seconds['purepen']).median:.2f}"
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
