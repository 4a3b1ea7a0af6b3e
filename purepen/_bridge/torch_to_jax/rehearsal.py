"""Run a crosscheck's call in the critic's own precision, before it runs in float64.

That fills the critic's caches as the user's own calls would, and shows which dtypes it is used to.
"""

import contextlib

import torch
from torch import Tensor

from purepen._bridge.torch_to_jax.nominal import Dtypes
from purepen._core.errors import UnsupportedCritic
from purepen._core.problem import Problem
from purepen._torch.attempt import Attempt, Passes
from purepen._torch.call import TorchCall
from purepen._torch.restarts import in_precision, perform
from purepen._torch.state.stand_ins import StandIns


def rehearse(call: TorchCall) -> tuple[Dtypes, list[Tensor]]:
    """The critic's dtypes; and its buffers and the trainable tensors it used, which are to be widened too.

    If the critic takes the data in no precision, this raises what it raised in the likeliest.
    """

    def task(attempt: Attempt, problem: Problem) -> tuple[Dtypes, list[Tensor]]:
        parameters, errors = attempt.parameters, []
        critic_fn = parameters.critic_fn
        own = [tensor.dtype for tensor in parameters.tensors if tensor.is_floating_point()]
        for dtype in _precisions(own, problem.data):
            dtypes, tried = Dtypes(), problem if dtype is None else in_precision(problem, dtype)
            dtypes.usual = max(own, key=own.count, default=tried.data.dtype)
            parameters.critic_fn = dtypes.learning(critic_fn)
            try:
                used = _differentiate(call, attempt, tried)
                return dtypes, used + [
                    b for m in attempt.modules.all.values() for b in m.buffers(recurse=False)
                ]
            except Exception as error:
                errors.append(error)
            finally:
                parameters.critic_fn = critic_fn
        raise errors[0]

    return perform(call.objective, call.options, task, any_dtype=True)


def _precisions(own: list[torch.dtype], data: Tensor) -> list[torch.dtype | None]:
    """The precisions to try, for parameters of the dtypes `own`. None leaves every array as it was given."""
    if not own:
        return [None, torch.float32, torch.float64, torch.bfloat16, torch.float16]
    return [None, own[0]] if data.dtype in own else [own[0], None]


def _differentiate(call: TorchCall, attempt: Attempt, problem: Problem) -> list[Tensor]:
    """The tensors that it closes over. The comparison reports one that torch cannot differentiate twice."""
    parameters = attempt.parameters
    with contextlib.suppress(UnsupportedCritic), torch.enable_grad(), attempt.generators.forked():
        stand_ins = StandIns.as_leaves(parameters, parameters.asked_for())._replace(asked=None)
        attempt = call.bind(attempt.block(Passes.TRIAL), problem, stand_ins)
        attempt.guarded = stand_ins.tensors
        result = call.solve(attempt, problem, differentiates=True)
        result.pullback(torch.ones_like(result.value) if result.value.ndim else None, again=False)
        return [leaf for leaf in result.leaves if leaf not in stand_ins.origins]
    return []
