"""Whether `critic_loss` can merge its two backward passes and, if not, which op and line prevent it."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

import purepen
from purepen._cli.check.results import Result
from purepen._cli.check.trial import Trial
from purepen._core.objectives import CriticLoss
from purepen._core.options import Options
from purepen._core.problem import Problem
from purepen._core.stats import Outcome
from purepen._torch.attempt import Attempt
from purepen._torch.backward import merge
from purepen._torch.call import TorchCall
from purepen._torch.route import Route
from purepen._torch.traits import Obstacle

_TORCH, _OURS = (Path(package.__file__ or "").parent for package in (torch, purepen))


class _Inquiry(TorchCall):
    """A call that tries to merge at any size."""

    obstacle: Obstacle | None = None

    def route(self) -> Route:
        return super().route()._replace(is_large=True)

    def _value(self, attempt: Attempt, problem: Problem) -> Outcome:
        outcome = super()._value(attempt, problem)
        self.obstacle = attempt.seen.obstacle
        return outcome


def merging(trial: Trial, parameters: list[torch.Tensor]) -> Result:
    call = _Inquiry(
        CriticLoss(purepen.Kind.named("r1"), loss="logistic"),
        Options(
            critic_fn=trial.critic.fn, params=None, real=trial.real, fake=trial.fake, key=0, **trial.options
        ),
    )
    with warnings.catch_warnings(), torch.autograd.set_detect_anomaly(True, check_nan=False):
        warnings.simplefilter("ignore")
        call.value()
    if call.obstacle is None:
        pays = merge.pays(trial.real, parameters)
        summary = "merge in critic_loss with R1 or R2"
        return Result(
            "ok", summary if pays else f"{summary}, once the batch is large enough to gain", {"merged": True}
        )
    reason, node, stack = call.obstacle
    op, line = node and _op_of(node), _line_of(stack)
    summary = " ".join(filter(None, ["do not merge:", op, line and f"at {line}", reason]))
    return Result("ok", summary, {"merged": False, "op": op, "line": line})


def _op_of(node: str) -> str:
    """The op behind a node's name, such as `native_batch_norm` for `NativeBatchNormBackward0`."""
    name = re.sub(r"^.*::|^Purepen|Backward\d*$", "", node).replace("Recomputed", "Checkpoint")
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _line_of(stack: Sequence[str]) -> str | None:
    """The innermost in the critic's own code; else that of torch's layer, as in a bare `Sequential`."""
    frames = [found.groups() for entry in stack if (found := re.match(r'\s*File "(.*)", line (\d+)', entry))]
    start = next((n for n, (file, _) in enumerate(frames) if Path(file).is_relative_to(_OURS / "_torch")), 0)
    inside = [(Path(file), line) for file, line in frames[start:]]
    own = [frame for frame in inside if not any(map(frame[0].is_relative_to, (_TORCH, _OURS)))]
    layers = [frame for frame in inside if frame[0].is_relative_to(_TORCH / "nn" / "modules")]
    return next((f"{file.name}:{line}" for file, line in reversed(own or layers)), None)
