"""How long the first compiled step takes in a new process, with Inductor's cache empty and then filled."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from bench.harness import Settings, Workload, print_table
from bench.jobs import JOBS
from bench.peer import compiled_by_torch

NAMES = "tiny", "stylegan2"
CONTENDERS = "compile=True", "torch.compile"


def run(settings: Settings) -> None:
    if settings.compile:
        print_table("The first step, with a cold and a warm cache", _rows(settings))


def _rows(settings: Settings) -> Iterator[dict[str, object]]:
    for name in settings.among(*NAMES):
        row: dict[str, object] = {"workload": name}
        for contender in CONTENDERS:
            with tempfile.TemporaryDirectory() as cache:
                for state in ("cold", "warm"):
                    row[f"{contender}, {state}"] = subprocess.check_output(
                        [sys.executable, "-m", __name__, name, contender, str(settings.device)],
                        cwd=Path(__file__).parent.parent,
                        env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache},
                        text=True,
                    ).strip()
        yield row


def _first_step(name: str, contender: str, device: str) -> str:
    """The time includes loading the compiler. A contender that does not compile says why instead."""
    work, job = Workload.named(name, torch.device(device)), JOBS["step"]
    truth, start = job.by_hand(work)(), time.perf_counter()
    if contender == "compile=True":
        warnings.filterwarnings("error", "compile=True")
        job.ours(work, compile=True)()[0].item()
    elif isinstance(verdict := compiled_by_torch(job, work, truth), str):
        return verdict
    return f"{time.perf_counter() - start:.0f} s"


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    print(_first_step(*sys.argv[1:]))
