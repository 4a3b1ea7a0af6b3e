"""The process that runs the user's code. It appends each stage's result to a file, as a line of JSON."""

import json
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from purepen._cli.check import stages
from purepen._cli.check.loading import explain, load_critic
from purepen._cli.check.results import STAGES, Result, Subject
from purepen._cli.check.trial import Critic, Trial, prepare
from purepen._cli.usage import CommandError
from purepen._core.arrays import Tree
from purepen._core.frameworks import is_instance


def critic_of(model: Tree, device: str) -> Critic:
    """Wrap the model, importing only its own framework."""
    if is_instance(model, "torch.nn", "Module"):
        from purepen._cli.check.torch_critic import TorchCritic

        return TorchCritic(model, device)
    from purepen._cli.check.jax_critic import JaxCritic

    return JaxCritic(model, device)


def examine(trial: Trial) -> Iterator[tuple[str, Result]]:
    """Each stage's result. The later stages need a penalty that works."""
    works = True
    for stage in STAGES:
        try:
            result = (
                getattr(stages, stage)(trial) if works else Result("skipped", "needs a penalty that works")
            )
        except Exception as error:
            result = Result("finding", f"raised {explain(error)}")
        if stage == "penalty":
            works = result.status == "ok"
        yield stage, result


def main(subject: Subject, journal: Path) -> None:
    if find_spec("torch"):
        import torch

        torch.manual_seed(0)
    with journal.open("a", buffering=1) as file:
        try:
            trial = prepare(critic_of(load_critic(subject.target), subject.device), subject)
        except CommandError as error:
            print(json.dumps(["error", str(error)]), file=file)
            return
        for entry in examine(trial):
            print(json.dumps(entry), file=file)


if __name__ == "__main__":
    main(Subject.from_json(sys.argv[1]), Path(sys.argv[2]))
    os._exit(0)  # without waiting for threads that the user's code started
