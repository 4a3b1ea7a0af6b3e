"""Check a call's arguments and run it; again, if its critic turns out to need another `Plan`.

The plan is remembered, so that the critic's later calls run once.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch

from purepen._core.batch_norm import warn_batch_norm
from purepen._core.errors import UnsupportedCritic
from purepen._core.objectives import Objective
from purepen._core.options import Options
from purepen._core.problem import Problem, make_problem
from purepen._torch import arrays as xp
from purepen._torch.compat import private
from purepen._torch.critics import TorchCritic
from purepen._torch.distributed import sharding
from purepen._torch.parameters import Parameters
from purepen._torch.plan import Again, Plan, Route, remembered
from purepen._torch.random.generators import Generators
from purepen._torch.run import Passes, Run
from purepen._torch.seen import Seen
from purepen._torch.settings import Settings, ensuring, stop_compiling
from purepen._torch.state.modules import Modules
from purepen._torch.state.stand_ins import StandIns

T = TypeVar("T")
Task = Callable[[Run, Problem], T]
_PLAIN = Plan()


def perform(
    objective: Objective,
    options: Options,
    task: Task[T],
    *,
    may_shard: bool = False,
    any_dtype: bool = False,
    problem: Problem | None = None,
) -> T:
    """A task that `may_shard` can do with this rank's part of FSDP2's parameters.

    One that takes `any_dtype` casts the data itself. A `problem` that was made already has made its draws.
    """
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            return perform(objective, options, task, may_shard=may_shard, any_dtype=any_dtype)
    attempts = _Attempts(objective, options, may_shard, any_dtype)
    return ensuring(functools.partial(attempts.until_one_serves, task, problem), attempts.clean_up)


class _Attempts:
    def __init__(self, objective: Objective, options: Options, may_shard: bool, any_dtype: bool) -> None:
        self._objective, self._options = objective, options
        self._may_shard, self._any_dtype = may_shard, any_dtype
        self._settings, self._plan, self._is_first = Settings(), _PLAIN, False
        self._run: Run | None = None

    def until_one_serves(self, task: Task[T], problem: Problem | None) -> T:
        objective, options = self._objective, self._options
        self._settings.change()
        parameters = self._parameters()
        problem = problem or make_problem(xp, objective, options, parameters.device)
        data = problem.data
        parameters.check_against(options.data_name, data, any_dtype=self._any_dtype)
        plans, code = remembered(options.critic_fn, parameters.roots)
        key = code, data.dtype, xp.autocast_dtype(data.device.type), options.backend, _is_training(parameters)
        self._is_first = key not in plans
        self._plan = plans.get(key) or Plan(float16=data.dtype is torch.float16 and not parameters.units)
        if parameters.lazy and not self._is_ordinary(problem):
            self._plan = self._plan._replace(initialises=True)
        if parameters.left_sharded and self._needs_all():
            parameters = self._parameters()
        generators = Generators(options.key, data.device, with_host=self._is_first)
        while True:
            try:
                if self._plan.initialises:
                    run = self._start(parameters, generators, initialising=True)
                    _initialise(run, problem, self._any_dtype)
                    parameters = self._parameters()
                result = task(run := self._start(parameters, generators), problem)
                if generators.is_unread and generators.were_used():
                    raise Again("draws")
                break
            except Again as again:
                self._plan = self._plan.after(again)
            except Exception:
                if not stop_compiling():  # unless the critic has just loaded Dynamo, as flex attention does
                    raise
            self._end()
            generators.rewind()
            if self._run is not None:
                if not self._is_first and self._run.modules.at_start.wrote_large():
                    plans.pop(key, None)
                    raise _cannot_start_again()
                self._run.modules.at_start.restore()
            parameters = self._parameters()
        stores = self._plan.stores or any(reference() is not None for reference in run.seen.inputs)
        if self._plan is not plans.get(key) or stores is not self._plan.stores or run.seen.swapped:
            swapped = run.seen.swapped or self._plan.swapped
            plans[key] = self._plan._replace(
                stores=stores, swapped=swapped, initialises=False, warms_up=False
            )
        report(run.seen, objective)
        return result

    def clean_up(self) -> None:
        self._end()
        self._settings.restore()

    def _parameters(self) -> Parameters:
        options = self._options
        return Parameters(
            options.critic_fn, options.params, self._stays_sharded, takes_params=options.takes_params
        )

    def _is_ordinary(self, problem: Problem) -> bool:
        """Whether the call is a plain forward pass, in which lazy modules can initialise themselves."""
        is_whole = not (
            problem.is_split or isinstance(self._options.params, Mapping) or private.in_transform()
        )
        return self._objective.advances_state and self._may_shard and is_whole

    def _start(self, parameters: Parameters, generators: Generators, *, initialising: bool = False) -> Run:
        advances = self._objective.advances_state and not initialising
        modules = Modules(
            parameters.modules, advances=advances, is_first=self._is_first, initialising=initialising
        )
        self._run = Run(parameters, generators, self._settings, self._plan, modules)
        if not generators.is_unread or self._plan.draws:
            generators.seed()
        return self._run

    def _end(self) -> None:
        if (run := self._run) is not None:
            while run.open:
                run.open[-1].restore()
                run.open.pop()
            run.generators.close()

    def _needs_all(self) -> bool:
        return self._plan.gathers_all or self._plan.inner_gradient or self._plan.float16

    def _stays_sharded(self, units: Sequence[sharding.Unit]) -> bool:
        options = self._options
        if self._needs_all() or not (self._may_shard and sharding.pays(units)):
            return False
        # Every pass then communicates, so the ranks must have as many chunks.
        return not options.chunk_size or sharding.ranks_agree(units, _rows(options))


def in_precision(problem: Problem, dtype: torch.dtype) -> Problem:
    def cast(value: object) -> object:
        return value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    batches, scalars = xp.tree_map(cast, (problem.batches, problem.scalars))
    return problem._replace(batches=batches, scalars=scalars)


def report(seen: Seen, objective: Objective) -> None:
    if seen.batch_norm and objective.warns_of_batch_norm:
        warn_batch_norm()


def _cannot_start_again() -> UnsupportedCritic:
    return UnsupportedCritic(
        "critic_fn has begun to do something that makes the call start again, such as taking a gradient or "
        "drawing under a key on the GPU, but it had already overwritten a large buffer. Pass a critic_fn of "
        "its own for each way in which the critic runs."
    )


def _is_training(parameters: Parameters) -> bool:
    """Dropout may need another plan."""
    return bool(parameters.roots) and parameters.roots[0].training


def _rows(options: Options) -> torch.Tensor:
    firsts = [next(iter(xp.flatten(data)[0]), None) for data in (options.real, options.fake)]
    return torch.tensor([sum(getattr(first, "shape", ())[:1]) for first in firsts])


def _initialise(run: Run, problem: Problem, any_dtype: bool) -> None:
    """Run the critic once, and keep only what its lazy modules do to themselves."""
    parameters = run.parameters
    if any_dtype:
        own = (p.dtype for root in parameters.roots for p in root.parameters() if p.is_floating_point())
        problem = in_precision(problem, next(own, problem.data.dtype))
    with run.bound(StandIns.of(parameters, parameters.tensors), Route(1)).block(Passes.TRIAL) as run:
        TorchCritic(run, problem.evaluations[0], "batch").untracked(
            problem.batches[0].x, problem.batches[0].arrays
        )
