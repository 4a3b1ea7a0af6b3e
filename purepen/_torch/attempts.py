"""Check a call's arguments and run it; again, in the rare case that its critic needs another `Plan`."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from purepen._core.batch_norm import warn_batch_norm
from purepen._core.objectives import Objective
from purepen._core.options import Options
from purepen._core.problem import Problem, make_problem
from purepen._torch import arrays as xp
from purepen._torch.critics import TorchCritic
from purepen._torch.distributed import sharding
from purepen._torch.generators import Generators
from purepen._torch.parameters import Parameters
from purepen._torch.plan import Again, Plan, Rules
from purepen._torch.restore import stashes
from purepen._torch.run import Run
from purepen._torch.seen import Seen
from purepen._torch.settings import ensuring, finding_modules, run_settled, stop_compiling
from purepen._torch.stand_ins import StandIns

T = TypeVar("T")
Task = Callable[[Run, Problem], T]


def perform(
    objective: Objective, options: Options, task: Task[T], *, may_shard: bool = False, any_dtype: bool = False
) -> T:
    """A task that `may_shard` can do with this rank's part of FSDP2's parameters.

    One that takes `any_dtype` casts the data itself.
    """
    return run_settled(functools.partial(_perform, objective, options, task, may_shard, any_dtype))


def _perform(objective: Objective, options: Options, task: Task[T], may_shard: bool, any_dtype: bool) -> T:
    plan = Plan()

    def stays_sharded(units: Sequence[sharding.Unit]) -> bool:
        if (
            not may_shard
            or plan.gathers_all
            or plan.inner_gradient
            or plan.float16
            or not sharding.pays(units)
        ):
            return False
        # Every pass then communicates, so the ranks must have as many chunks.
        return not options.chunk_size or sharding.ranks_agree(units, _rows(options))

    parameters = Parameters(options.critic_fn, options.params, stays_sharded)
    problem = make_problem(xp, objective, options, parameters.device)
    parameters.check_against(options.data_name, problem.data, any_dtype=any_dtype)
    generators = Generators(xp.drawn_key(options.key), problem.data.device)
    plan = Plan(
        initialises=parameters.lazy, float16=problem.data.dtype is torch.float16 and not parameters.units
    )
    while True:
        try:
            if plan.initialises:
                _attempt(
                    Run(parameters, generators, plan, is_first=True),
                    problem,
                    functools.partial(_initialise, any_dtype),
                )
                parameters = Parameters(options.critic_fn, options.params, stays_sharded)
            result = _attempt(run := Run(parameters, generators, plan), problem, task)
        except Again as again:
            (need,) = again.args
            if getattr(plan, need):
                raise AssertionError(f"purepen twice found that it needs {need}.") from again
            plan = plan._replace(**{need: True})
        except Exception:
            if not stop_compiling():  # unless the critic has only now loaded Dynamo, as flex attention does
                raise
        else:
            report(run.seen, objective)
            return result
        generators.rewind()
        parameters = Parameters(options.critic_fn, options.params, stays_sharded)


def _attempt(run: Run, problem: Problem, task: Task[T]) -> T:
    def seeded() -> T:
        run.generators.seed()
        if run.parameters.takes_params or problem.evaluations[0].score is not None:
            return finding_modules(functools.partial(task, run, problem))
        return task(run, problem)

    def clean_up() -> None:
        while run.open:
            run.open[-1].restore()
            run.open.pop()
        run.generators.close()

    return ensuring(seeded, clean_up)


def in_precision(problem: Problem, dtype: torch.dtype) -> Problem:
    def cast(value: object) -> object:
        return value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    batches, scalars = xp.tree_map(cast, (problem.batches, problem.scalars))
    return problem._replace(batches=batches, scalars=scalars)


def report(seen: Seen, objective: Objective) -> None:
    if seen.stash and objective.advances_state and torch.is_grad_enabled():
        raise stashes.refusal(seen.stash)
    if seen.batch_norm and objective.warns_of_batch_norm:
        warn_batch_norm()


def _rows(options: Options) -> torch.Tensor:
    firsts = [next(iter(xp.flatten(data)[0]), None) for data in (options.real, options.fake)]
    return torch.tensor([sum(getattr(first, "shape", ())[:1]) for first in firsts])


def _initialise(any_dtype: bool, run: Run, problem: Problem) -> None:
    """Run the critic once, and keep only what its lazy modules do to themselves."""
    parameters = run.parameters
    if any_dtype:
        own = (p.dtype for root in parameters.roots for p in root.parameters() if p.is_floating_point())
        problem = in_precision(problem, next(own, problem.data.dtype))
    with run.bound(StandIns.of(parameters, parameters.tensors), Rules(1)).restored() as run:
        TorchCritic(run, problem.evaluations[0], "batch").untracked(
            problem.batches[0].x, problem.batches[0].arrays
        )
