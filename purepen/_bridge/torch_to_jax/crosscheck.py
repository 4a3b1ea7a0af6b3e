"""Solve a torch critic's problem on both backends in float64, and compare."""

import dataclasses
import functools
import traceback

import torch
from torch import Tensor

from purepen._bridge.compare import Quantities, report
from purepen._bridge.torch_to_jax import suspects
from purepen._bridge.torch_to_jax.call import OracleCall
from purepen._bridge.torch_to_jax.float64 import everything_float64
from purepen._bridge.torch_to_jax.rehearsal import rehearse
from purepen._core.errors import UnsupportedCritic
from purepen._core.objectives import InputGradients, Objective
from purepen._core.options import Options
from purepen._core.problem import Problem
from purepen._core.report import Report
from purepen._core.trees import arrays_in
from purepen._torch import arrays as xp
from purepen._torch.attempt import Attempt, Passes
from purepen._torch.call import TorchCall, by_tensor
from purepen._torch.restarts import in_precision, perform
from purepen._torch.state.stand_ins import StandIns


class _Reporting(OracleCall):
    refuses_other_gradients = False  # they are what is to be reported


def compare(objective: Objective, options: Options) -> Report:
    key = 0 if options.key is None else xp.key_as_int(options.key)
    options = dataclasses.replace(options, key=key)
    dtypes, others = rehearse(TorchCall(objective, options))
    if options.score is not None:
        options = dataclasses.replace(options, score=functools.partial(dtypes.show_to, options.score))
    by_torch, by_jax = TorchCall(objective, options), _Reporting(objective, options)

    def compared(attempt: Attempt, problem: Problem) -> Report:
        try:
            ours = _quantities(by_torch, attempt, problem, others)
        except UnsupportedCritic as error:
            return Report((), (str(error),))
        except (AssertionError, RuntimeError, TypeError) as error:
            return Report((), (_needs_its_precision(error),))

        def explain() -> tuple[str, ...]:
            calls = attempt.seen.custom_calls = []
            _quantities(by_torch, attempt, problem._replace(method="batch"), others)
            return suspects.notes(calls)

        assert objective.kind is not None
        weight = xp.as_tensor(problem.scalars.weight, torch.device("cpu")).item()
        theirs = _quantities(by_jax, attempt, problem, others)
        return report(ours, theirs, cancelled=objective.kind.target * abs(weight), explain=explain)

    def task(attempt: Attempt, problem: Problem) -> Report:
        attempt.parameters.critic_fn = dtypes.labelling(options.critic_fn)
        problem = in_precision(problem, torch.float64)
        with everything_float64(problem.data.device), dtypes.shown(), torch.enable_grad():
            return compared(attempt, problem)

    return perform(objective, options, task, any_dtype=True)


def _needs_its_precision(error: Exception) -> str:
    where = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"The critic runs in its own precision, but in float64 {where.filename}:{where.lineno} raised "
        f"{error!r}. If that is a native kernel or TorchScript, check a version in plain torch."
    )


def _in_float64(
    call: TorchCall, attempt: Attempt, problem: Problem, others: list[Tensor], *, tracks: bool
) -> Attempt:
    parameters = attempt.parameters
    stand_ins = StandIns.as_leaves(parameters, parameters.asked_for(), torch.float64)
    stand_ins = stand_ins.widened(parameters.modules, others, torch.float64)
    attempt = call.bind(
        attempt.block(Passes.TRIAL), problem, stand_ins._replace(asked=None if tracks else set())
    )
    attempt.guarded = [*stand_ins.tensors, *stand_ins.origins]
    return attempt


def _quantities(call: TorchCall, attempt: Attempt, problem: Problem, others: list[Tensor]) -> Quantities:
    """`others` are the critic's buffers, and the trainable tensors that it closes over."""
    parameters, bound = attempt.parameters, _in_float64(call, attempt, problem, others, tracks=True)
    with attempt.generators.forked():
        result = call.solve(bound, problem, differentiates=True)
    # Unequal weights, so that errors in two samples' gradients cannot cancel.
    value, tensors = result.value, bound.stand_ins.tensors
    cotangent = torch.linspace(1, 2, len(value), device=value.device) if value.ndim else None
    own = set(tensors)
    rest = [leaf for leaf in bound.stand_ins.origins if leaf.requires_grad and leaf not in own]
    gradients = by_tensor(result, cotangent, [*tensors, *rest])
    with attempt.generators.forked():
        found = {"value": value, "input gradients": _input_gradients(call, attempt, problem, others)}

    for name, want, gradient, like in zip(
        parameters.names(), parameters.asked_for(), gradients, tensors, strict=False
    ):
        if want:
            found[name] = torch.zeros_like(like) if gradient is None else gradient
    for number, (gradient, like) in enumerate(zip(gradients[len(tensors) :], rest, strict=True)):
        found[f"other tensor {number}"] = torch.zeros_like(like) if gradient is None else gradient
    return {name: tensor.clone().numpy(force=True) for name, tensor in found.items()}


def _input_gradients(call: TorchCall, attempt: Attempt, problem: Problem, others: list[Tensor]) -> Tensor:
    """The input gradients at the kind's points: shaped like the data if that is one array, else flat."""
    kind = problem.objective.kind
    assert kind is not None
    problem = problem._replace(objective=InputGradients(dataclasses.replace(kind, term="two-sided")))
    result = call.solve(
        _in_float64(call, attempt, problem, others, tracks=False), problem, differentiates=False
    )
    found = arrays_in(xp, result.aux)
    return found[0] if len(found) == 1 else torch.cat([gradient.flatten() for gradient in found])
