"""Check a call's arguments and run it; again, if its critic turns out to have a trait that matters.

The traits are remembered, so that the critic's later calls run once.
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
from purepen._torch.attempt import Attempt, Passes
from purepen._torch.compat import private
from purepen._torch.critics import TorchCritic
from purepen._torch.distributed import sharding
from purepen._torch.parameters import Parameters
from purepen._torch.random.generators import Generators
from purepen._torch.route import Route
from purepen._torch.settings import TorchSettings, ensuring, stop_compiling
from purepen._torch.state.modules import Modules
from purepen._torch.state.stand_ins import StandIns
from purepen._torch.traits import CriticTraits, Observations, Restart, remembered

T = TypeVar("T")
Task = Callable[[Attempt, Problem], T]
_PLAIN = CriticTraits()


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
        self._settings, self._traits, self._is_first = TorchSettings(), _PLAIN, False
        self._attempt: Attempt | None = None

    def until_one_serves(self, task: Task[T], problem: Problem | None) -> T:
        objective, options = self._objective, self._options
        self._settings.change()
        parameters = self._parameters()
        problem = problem or make_problem(xp, objective, options, parameters.device)
        data = problem.data
        parameters.check_against(options.data_name, data, any_dtype=self._any_dtype)
        known, code = remembered(options.critic_fn, parameters.roots)
        key = code, data.dtype, xp.autocast_dtype(data.device.type), options.backend, _is_training(parameters)
        self._is_first = key not in known
        self._traits = known.get(key) or CriticTraits(
            float16=data.dtype is torch.float16 and not parameters.units
        )
        is_one_pass = self._is_one_pass(problem)
        if parameters.lazy and not is_one_pass:
            self._traits = self._traits._replace(initialises=True)
        if parameters.left_sharded and self._needs_all():
            parameters = self._parameters()
        generators = Generators(options.key, data.device)
        while True:
            try:
                if self._traits.initialises:
                    attempt = self._start(parameters, generators, advances=False, initialising=True)
                    _initialise(attempt, problem, self._any_dtype)
                    _rewind(attempt)
                    parameters = self._parameters()
                advances = objective.advances_state
                attempt = self._start(parameters, generators, advances=advances, initialising=is_one_pass)
                result = task(attempt, problem)
                if generators.is_unread and generators.were_used():
                    raise Restart("draws")
                break
            except Restart as again:
                self._traits = self._traits.after(again)
            except Exception:
                if not stop_compiling():  # unless the critic has just loaded Dynamo, as flex attention does
                    raise
            self._end()
            if self._attempt is not None:
                _rewind(self._attempt)
                if not self._is_first and self._attempt.modules.at_start.wrote_large():
                    known.pop(key, None)
                    raise _cannot_start_again()
                self._attempt.modules.at_start.restore()
            parameters = self._parameters()
        stores = self._traits.stores or any(reference() is not None for reference in attempt.seen.inputs)
        if self._traits is not known.get(key) or stores is not self._traits.stores:
            known[key] = self._traits._replace(stores=stores, initialises=False, warms_up=False)
        report(attempt.seen, objective)
        return result

    def clean_up(self) -> None:
        self._end()
        self._settings.restore()

    def _parameters(self) -> Parameters:
        options = self._options
        return Parameters(
            options.critic_fn, options.params, self._stays_sharded, takes_params=options.takes_params
        )

    def _is_one_pass(self, problem: Problem) -> bool:
        """Whether each batch gets one plain forward pass, in which lazy modules can initialise themselves."""
        kind, is_swapped = self._objective.kind, isinstance(self._options.params, Mapping)
        is_paired = kind is not None and kind.term == "difference"
        return self._may_shard and not (problem.is_split or is_paired or is_swapped or private.in_transform())

    def _start(
        self, parameters: Parameters, generators: Generators, *, advances: bool, initialising: bool
    ) -> Attempt:
        modules = Modules(
            parameters.modules, advances=advances, is_first=self._is_first, initialising=initialising
        )
        strays = {} if self._attempt is None else self._attempt.seen.strays
        self._attempt = Attempt(parameters, generators, self._settings, self._traits, modules)
        self._attempt.seen.strays = strays
        if not generators.is_unread or self._traits.draws:
            generators.seed()
        return self._attempt

    def _end(self) -> None:
        if (attempt := self._attempt) is not None:
            while attempt.open:
                attempt.open[-1].restore()
                attempt.open.pop()
            attempt.generators.close()

    def _needs_all(self) -> bool:
        return self._traits.gathers_all or self._traits.inner_gradient or self._traits.float16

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


def report(seen: Observations, objective: Objective) -> None:
    if seen.batch_norm and objective.warns_of_batch_norm:
        warn_batch_norm()


def _rewind(attempt: Attempt) -> None:
    """A lazy module keeps the weights that it drew, so those draws are spent."""
    if not attempt.modules.initialised_any():
        attempt.generators.rewind()


def _cannot_start_again() -> UnsupportedCritic:
    return UnsupportedCritic(
        "critic_fn has begun to do something that makes the call start again, such as taking a gradient or "
        "drawing under a key on the GPU, but it had already overwritten a large buffer. Pass a critic_fn of "
        "its own for each way in which the critic runs."
    )


def _is_training(parameters: Parameters) -> bool:
    """Dropout may need other traits."""
    return bool(parameters.roots) and parameters.roots[0].training


def _rows(options: Options) -> torch.Tensor:
    firsts = [next(iter(xp.flatten(data)[0]), None) for data in (options.real, options.fake)]
    return torch.tensor([sum(getattr(first, "shape", ())[:1]) for first in firsts])


def _initialise(attempt: Attempt, problem: Problem, any_dtype: bool) -> None:
    """Run the critic once, and keep only what its lazy modules do to themselves."""
    parameters = attempt.parameters
    if any_dtype:
        own = (p.dtype for root in parameters.roots for p in root.parameters() if p.is_floating_point())
        problem = in_precision(problem, next(own, problem.data.dtype))
    with attempt.bound(StandIns.of(parameters, parameters.tensors), Route(1)).block(Passes.TRIAL) as attempt:
        TorchCritic(attempt, problem.evaluations[0], "batch").untracked(
            problem.batches[0].x, problem.batches[0].arrays
        )
