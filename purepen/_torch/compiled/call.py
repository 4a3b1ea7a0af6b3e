"""One call with `compile=True`: find the critic's script, and run it or say why that cannot be done."""

import collections
from collections.abc import Hashable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from purepen._core.errors import warn
from purepen._core.frameworks import is_module, owner_of
from purepen._core.problem import Problem, make_problem
from purepen._core.stats import Outcome
from purepen._torch import arrays as xp
from purepen._torch.attempts import perform
from purepen._torch.call import TorchCall, by_autograd, is_transformed
from purepen._torch.compat import dynamo, messages, private
from purepen._torch.compiled import refusals
from purepen._torch.compiled.capture import Script
from purepen._torch.compiled.steps import Declined, Repeat, Step
from purepen._torch.engine import Engine, Result
from purepen._torch.run import Run
from purepen._torch.split import chunks
from purepen._torch.split.interaction import refuse_if_unsplittable

T = TypeVar("T")
MOST_SCRIPTS = 32
_scripts: collections.OrderedDict[Hashable, Script | None] = collections.OrderedDict()
"""None is for a critic that runs uncompiled."""
_repeatable: collections.OrderedDict[Hashable, Script] = collections.OrderedDict()
"""Where a `Repeat` is worth trying. Dynamo's guards decide, so a key need only be quick to make."""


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
            objective.with_functions(lambda function: id),
            options.second_derivative,
        )
        first = next(iter(xp.flatten(options.real)[0]), None)
        if (script := _repeatable.get(self._quick_key)) is None or not isinstance(first, Tensor):
            return super().value()
        problem = make_problem(xp, objective, options, first.device)
        return Repeat(options, problem).outcome(script) or perform(
            objective, options, self._value, problem=problem
        )

    def solve(self, run: Run, problem: Problem, *, differentiates: bool) -> Result:
        objective = problem.objective
        if problem.is_split and not problem.chunk_size and (objective.advances_state or objective.functions):
            # Under `vmap` those need the critic's Python, which chunks keep outside their engine.
            refuse_if_unsplittable(run, problem)
            whole = problem._replace(chunk_size=max(problem.samples))
            return chunks.solve(self._solve, run, whole, differentiates=differentiates)
        return super().solve(run, problem, differentiates=differentiates)

    def engine(self) -> Engine:
        return self._solve

    def _may_repeat(self) -> bool:
        """Whether all that the call does is to run its code once, on the critic's own tensors."""
        objective, options = self.objective, self.options
        is_split = options.chunk_size or options.method == "vmap" or objective.reduction == "none"
        has_stand_ins = isinstance(options.params, Mapping) and is_module(owner_of(options.critic_fn))
        is_tracked = torch.is_grad_enabled() and not (is_transformed() or torch.is_inference_mode_enabled())
        return is_tracked and objective.has_gradient and not (is_split or has_stand_ins)

    def _solve(self, run: Run, problem: Problem, *, differentiates: bool) -> Result:
        key = _key(run, problem, differentiates)
        if (script := _remember(_scripts, key, _scripts[key] if key in _scripts else Script())) is None:
            return by_autograd(run, problem, differentiates=differentiates)
        try:
            result = (step := Step(run, problem, differentiates=differentiates)).result(script)
        except Exception as error:
            if not _is_of_capture(error):
                raise
        else:
            _repeatable.pop(self._quick_key, None)
            if self._quick_key and step.is_repeatable:
                _remember(_repeatable, self._quick_key, script)
            return result

        # A critic that is at fault raises its own error here. One that fills a cache can be captured next.
        result = by_autograd(run, problem, differentiates=differentiates)
        try:
            Step(run, problem, differentiates=differentiates, only_captures=True).result(script)
        except Declined:
            pass
        except Exception as error:
            if not _is_of_capture(error):
                raise
            if not (part := _beyond_dynamo(run)):
                raise refusals.explained(error) from error
            _scripts[key] = None
            warn(
                f"compile=True: torch cannot capture {part}{refusals.where(error)}, so this runs uncompiled."
            )
        return result


def _is_of_capture(error: Exception) -> bool:
    return isinstance(error, dynamo.Failure) or messages.is_about_a_value(error)


def _beyond_dynamo(run: Run) -> str | None:
    """What a critic cannot well be rid of for the sake of compiling."""
    if run.parameters.units:
        return "FSDP2's hooks"
    if run.modules.scripted:
        return "a TorchScript module"
    has_hooks = run.seen.hook or any(map(private.has_backward_hooks, run.modules.all.values()))
    return "a backward hook" if has_hooks else None


def _key(run: Run, problem: Problem, differentiates: bool) -> Hashable:
    """What shapes a program and Dynamo does not see; and enough to tell unlike critics apart."""
    parameters = run.parameters
    return (
        getattr(parameters.critic_fn, "__code__", None) or type(parameters.critic_fn).__qualname__,
        tuple([type(module).__qualname__ for module in parameters.modules]),
        tuple([(tensor.shape, tensor.requires_grad) for tensor in run.stand_ins.tensors]),
        problem.objective.with_functions(lambda function: id),
        problem.method,
        problem.is_split,
        run.route,
        differentiates,
    )


def _remember(cache: collections.OrderedDict[Hashable, T], key: Hashable, script: T) -> T:
    """The least recently used makes room."""
    cache[key] = script
    cache.move_to_end(key)
    if len(cache) > MOST_SCRIPTS:
        cache.popitem(last=False)
    return script
