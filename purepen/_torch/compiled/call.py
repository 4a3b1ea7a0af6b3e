"""One call with `compile=True`: find the critic's script, and run it, or else run uncompiled."""

import collections
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from purepen._core.annealing import form_of
from purepen._core.errors import warn
from purepen._core.frameworks import is_module, owner_of
from purepen._core.problem import Problem, make_problem
from purepen._core.stats import Outcome
from purepen._torch import arrays as xp
from purepen._torch.attempt import Attempt
from purepen._torch.backward import merge
from purepen._torch.call import TorchCall, by_autograd, is_transformed
from purepen._torch.compat import dynamo
from purepen._torch.compiled.callers import FullCaller, RepeatCaller
from purepen._torch.compiled.capture import Script
from purepen._torch.compiled.causes import cause_of
from purepen._torch.compiled.program import CompileMode
from purepen._torch.engine import Engine, Result
from purepen._torch.restarts import perform
from purepen._torch.split import chunks
from purepen._torch.split.interaction import refuse_if_unsplittable

MOST_SCRIPTS = 32
_scripts: collections.OrderedDict[Hashable, Script] = collections.OrderedDict()
_repeatable: collections.OrderedDict[Hashable, Script] = collections.OrderedDict()
"""The scripts worth a `RepeatCaller`. Dynamo's guards decide, so a key need only be quick to make."""


class CompiledCall(TorchCall):
    _quick_key: Hashable = None

    def value(self) -> Outcome:
        objective, options = self.objective, self.options
        if not self._may_repeat():
            return super().value()
        critic = options.critic_fn
        self._quick_key = (
            getattr(critic, "__code__", None) or id(critic),
            id(options.params) if is_module(options.params) else None,
            *(form_of(objective), options.second_derivative, options.replays),
        )
        first = next(iter(xp.flatten(options.real)[0]), None)
        if (script := _repeatable.get(self._quick_key)) is None or not isinstance(first, Tensor):
            return super().value()
        problem = make_problem(xp, objective, options, first.device)
        repeated = RepeatCaller(options, problem).outcome(script)
        return repeated or perform(objective, options, self._value, problem=problem)

    def solve(self, attempt: Attempt, problem: Problem, *, differentiates: bool) -> Result:
        objective = problem.objective
        if problem.is_split and not problem.chunk_size and (objective.advances_state or objective.functions):
            # Under `vmap` those need the critic's Python, which chunks keep outside their engine.
            refuse_if_unsplittable(attempt, problem)
            whole = problem._replace(chunk_size=max(problem.samples))
            return chunks.solve(self._solve, attempt, whole, differentiates=differentiates)
        return super().solve(attempt, problem, differentiates=differentiates)

    def engine(self) -> Engine:
        return self._solve

    def _may_repeat(self) -> bool:
        """Whether all that the call does is to run its code once, on the critic's own tensors."""
        objective, options = self.objective, self.options
        is_split = options.chunk_size or options.method == "vmap" or objective.reduction == "none"
        has_stand_ins = isinstance(options.params, Mapping) and is_module(owner_of(options.critic_fn))
        is_tracked = torch.is_grad_enabled() and not (is_transformed() or torch.is_inference_mode_enabled())
        return is_tracked and objective.has_gradient and not (is_split or has_stand_ins)

    def _solve(self, attempt: Attempt, problem: Problem, *, differentiates: bool) -> Result:
        critic_fn, modules = attempt.parameters.critic_fn, attempt.parameters.modules
        code: Any = getattr(getattr(critic_fn, "func", critic_fn), "__code__", type(critic_fn))
        mode = CompileMode(differentiates, self.options.replays, dynamo.default_device())
        # What shapes a program and Dynamo does not see; and enough to tell unlike critics apart.
        key = (
            getattr(code, "__qualname__", code),
            tuple([type(module).__qualname__ for module in modules]),
            tuple([(tensor.shape, tensor.requires_grad) for tensor in attempt.stand_ins.tensors]),
            form_of(problem.objective),
            *(problem.method, problem.is_split, attempt.route, mode),
        )
        script, critic = _remember(_scripts, key, _scripts.get(key) or Script()), (*modules, code)[0]
        _repeatable.pop(self._quick_key, None)
        step, cause, may_pass = FullCaller(attempt, problem, mode), None, False
        try:
            if id(critic) not in script.uncompiled and (result := step.result(script)):
                if self._quick_key and step.is_repeatable:
                    _remember(_repeatable, self._quick_key, script)
                return result
        except Exception as error:
            cause, may_pass = cause_of(error), isinstance(error, dynamo.Failure)

        # A critic that is at fault raises its own error here. One that fills a cache can be captured next.
        route = attempt.route._replace(
            compiles=False, is_large=merge.pays(problem.data, attempt.stand_ins.tensors)
        )
        result = by_autograd(attempt.bound(attempt.stand_ins, route), problem, differentiates=differentiates)
        if cause := step.obstacle(script) if may_pass else cause:
            script.uncompiled[id(critic)] = critic
            warn(f"compile=True: this critic runs uncompiled, because {cause}.")
        return result


def _remember(cache: collections.OrderedDict[Hashable, Script], key: Hashable, script: Script) -> Script:
    """The least recently used makes room."""
    cache[key] = script
    cache.move_to_end(key)
    if len(cache) > MOST_SCRIPTS:
        cache.popitem(last=False)
    return script
