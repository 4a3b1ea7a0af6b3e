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
from purepen._torch.attempts import in_precision, perform
from purepen._torch.call import TorchCall
from purepen._torch.sandbox.sandbox import Sandbox


class _Reporting(OracleCall):
    refuses_other_gradients = False  # they are what is to be reported


def compare(objective: Objective, options: Options) -> Report:
    key = 0 if options.key is None else xp.key_as_int(options.key)
    options = dataclasses.replace(options, key=key)
    dtypes = rehearse(TorchCall(objective, options))
    if options.score is not None:
        options = dataclasses.replace(options, score=functools.partial(dtypes.show_to, options.score))
    by_torch, by_jax = TorchCall(objective, options), _Reporting(objective, options)

    def compared(sandbox: Sandbox, problem: Problem) -> Report:
        try:
            ours = _quantities(by_torch, sandbox, problem)
        except UnsupportedCritic as error:
            return Report((), (str(error),))
        except (AssertionError, RuntimeError, TypeError) as error:
            return Report((), (_needs_its_precision(error),))

        def explain() -> tuple[str, ...]:
            calls = sandbox.seen.custom_calls = []
            _quantities(by_torch, sandbox, problem._replace(method="batch"))
            return suspects.notes(calls)

        assert objective.kind is not None
        weight = xp.as_tensor(problem.scalars.weight, torch.device("cpu")).item()
        theirs = _quantities(by_jax, sandbox, problem)
        return report(ours, theirs, cancelled=objective.kind.target * abs(weight), explain=explain)

    def task(sandbox: Sandbox, problem: Problem) -> Report:
        sandbox.parameters.critic_fn = dtypes.labelling(options.critic_fn)
        problem = in_precision(problem, torch.float64)
        with everything_float64(problem.data.device), dtypes.shown(), torch.enable_grad():
            return compared(sandbox, problem)

    return perform(objective, options, task, any_dtype=True)


def _needs_its_precision(error: Exception) -> str:
    where = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"The critic runs in its own precision, but in float64 {where.filename}:{where.lineno} raised "
        f"{error!r}. If that is a native kernel or TorchScript, check a version in plain torch."
    )


def _quantities(call: TorchCall, sandbox: Sandbox, problem: Problem) -> Quantities:
    tensors, wanted = sandbox.parameters.tensors, sandbox.parameters.asked_for()
    bound, leaves = call.bind(sandbox, problem, tensors, wanted, tracks=True, dtype=torch.float64)
    with sandbox.generators.forked():
        (value, *_), pullback = call.solve(bound, leaves, problem, differentiates=True)
    # Unequal weights, so that errors in two samples' gradients cannot cancel.
    cotangent = torch.linspace(1, 2, len(value), device=value.device) if value.ndim else None
    gradients = pullback(cotangent, again=False)
    with sandbox.generators.forked():
        found = {"value": value, "input gradients": _input_gradients(call, sandbox, problem)}

    own = leaves.by_tensor(gradients, tensors, bound.tensors)
    for name, want, gradient, like in zip(
        sandbox.parameters.names(), wanted, own, bound.tensors, strict=True
    ):
        if want:
            found[name] = torch.zeros_like(like) if gradient is None else gradient
    pairs = zip(leaves.originals, gradients, strict=False)
    others = [gradient for original, gradient in pairs if not any(original is tensor for tensor in tensors)]
    found |= {f"other tensor {n}": gradient for n, gradient in enumerate(others) if gradient is not None}
    return {name: tensor.clone().numpy(force=True) for name, tensor in found.items()}


def _input_gradients(call: TorchCall, sandbox: Sandbox, problem: Problem) -> Tensor:
    """At the kind's own points: shaped like the data if that is one array, else flattened."""
    kind, tensors = problem.objective.kind, sandbox.parameters.tensors
    assert kind is not None
    problem = problem._replace(objective=InputGradients(dataclasses.replace(kind, term="two-sided")))
    bound, leaves = call.bind(
        sandbox, problem, tensors, [False] * len(tensors), tracks=False, dtype=torch.float64
    )
    found = arrays_in(xp, call.solve(bound, leaves, problem, differentiates=False)[0].aux)
    return found[0] if len(found) == 1 else torch.cat([gradient.flatten() for gradient in found])
