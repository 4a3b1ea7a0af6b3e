"""The process that runs the user's code. It appends each stage's result to a file, as a line of JSON."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from purepen._cli.check import stages
from purepen._cli.check.loading import explain, load_critic
from purepen._cli.check.merging import merging
from purepen._cli.check.results import Result, Subject
from purepen._cli.check.trial import Trial, prepare
from purepen._cli.usage import CommandError, torch_device


def examine(trial: Trial) -> Iterator[tuple[str, Result]]:
    """Each stage's result. The later stages need a penalty that works."""
    sizes = [parameter.numel() for parameter in trial.critic.parameters()]
    mode = "training" if trial.critic.training else "eval"
    summary = f"{type(trial.critic).__name__}, {sum(sizes):,} parameters, {mode} mode"
    yield "critic", Result("ok", summary, {"parameters": sum(sizes), "training": trial.critic.training})

    works = True
    for stage in (stages.penalty, stages.norms, stages.interaction, merging, stages.cost, stages.oracle):
        try:
            result = stage(trial) if works else Result("skipped", "needs a penalty that works")
        except Exception as error:
            result = Result("finding", f"raised {explain(error)}")
        if stage is stages.penalty:
            works = result.status == "ok"
        yield stage.__name__, result


def main(subject: Subject, journal: Path) -> None:
    with journal.open("a", buffering=1) as file:
        try:
            device = torch_device(subject.device)
            torch.manual_seed(0)
            trial = prepare(load_critic(subject.target), tuple(subject.shape), subject.kind, device)
        except CommandError as error:
            print(json.dumps(["error", str(error)]), file=file)
            return
        for entry in examine(trial):
            print(json.dumps(entry), file=file)


if __name__ == "__main__":
    main(Subject(*json.loads(sys.argv[1])), Path(sys.argv[2]))
    os._exit(0)  # without waiting for threads that the user's code started
