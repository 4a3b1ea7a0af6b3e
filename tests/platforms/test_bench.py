"""What the benchmark does when a contender does not fit, is refused or is wrong."""

import functools

import pytest
import torch

from bench import sizes
from bench.harness import Settings, Workload, distance
from bench.jobs import JOBS
from bench.peer import compiled_by_torch

CPU = torch.device("cpu")


def full_size_row(monkeypatch, capsys, **changes):
    monkeypatch.setitem(JOBS, "eikonal", JOBS["eikonal"]._replace(**changes))
    sizes.run(Settings(CPU, seconds=0, workloads=["full-sdf"], steps=0, compile=False))
    header, _, row = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-3:])
    return dict(zip(header, row, strict=True))


def out_of_memory_once(formula):
    errors = [torch.OutOfMemoryError()]

    def failing(*arguments):
        if errors:
            raise errors.pop()
        return formula(*arguments)

    return failing


def test_purepen_is_timed_alone_where_the_hand_written_step_does_not_fit(monkeypatch, capsys):
    row = full_size_row(monkeypatch, capsys, formula=out_of_memory_once(JOBS["eikonal"].formula))
    assert row["by hand"] == "out of memory"
    assert row["speed"].endswith(" ms")


@pytest.mark.parametrize("fits", [True, False])
def test_a_wrong_gradient_is_not_timed(monkeypatch, capsys, fits):
    _, formula, call = JOBS["eikonal"]
    with pytest.raises(SystemExit, match="nothing was timed"):
        full_size_row(
            monkeypatch,
            capsys,
            formula=formula if fits else out_of_memory_once(formula),
            call=lambda work, compile: 1.01 * call(work, compile=compile),
        )


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_each_way_to_do_a_job_gives_the_same_gradient(job):
    work = Workload.named("tiny", CPU)
    for step in job.by_hand(work, None), job.ours(work):
        assert distance(step(), job.by_hand(work)()) < 1e-5


def test_the_peer_is_timed_only_if_it_compiles_and_is_right(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    work, job = Workload.named("tiny", CPU), JOBS["R1"]
    truth = job.by_hand(work)()
    assert distance(compiled_by_torch(job, work, truth)(), truth) < 1e-5
    assert compiled_by_torch(job, work, [2 * part for part in truth]) == "wrong by 5e-01"
    work.critic.register_forward_hook(torch.compiler.disable(lambda *_: None))
    assert compiled_by_torch(job, work, truth) == "refused"
