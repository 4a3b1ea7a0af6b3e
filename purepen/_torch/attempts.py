"""Check a call's arguments and run it, again each time that its critic turns out to need something."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from purepen._core.batch_norm import warn_batch_norm
from purepen._core.difference import warn_of_kink
from purepen._core.objectives import Objective
from purepen._core.options import Options
from purepen._core.problem import Problem, make_problem
from purepen._torch import arrays as xp
from purepen._torch import sharding
from purepen._torch.compat import private
from purepen._torch.critics import TorchCritic
from purepen._torch.parameters import Parameters
from purepen._torch.sandbox import stashes
from purepen._torch.sandbox.generators import Generators
from purepen._torch.sandbox.mode import Rules
from purepen._torch.sandbox.restart import Need, Restart
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.seen import Seen
from purepen._torch.sandbox.state import State
from purepen._torch.settings import ensuring, run_settled

T = TypeVar("T")
_NEED_WHOLE = (Need.WHOLE_PARAMETERS, Need.PARAMETER_COPIES, Need.THIRD_DERIVATIVE)
Task = Callable[[Sandbox, Problem], T]


def perform(
    objective: Objective, options: Options, task: Task[T], *, may_shard: bool = False, any_dtype: bool = False
) -> T:
    """A task that `may_shard` can do with this rank's part of FSDP2's parameters.

    One that takes `any_dtype` casts the data itself.
    """
    thawed: list[Tensor] = []
    attempts = functools.partial(_perform, objective, options, task, may_shard, any_dtype, thawed)
    return ensuring(functools.partial(run_settled, attempts), functools.partial(_set_flags, thawed, False))


def _set_flags(parameters: Sequence[Tensor], requires_grad: bool) -> None:
    for parameter in parameters:
        with private.unobserved():
            parameter.requires_grad_(requires_grad)


def _perform(
    objective: Objective,
    options: Options,
    task: Task[T],
    may_shard: bool,
    any_dtype: bool,
    thawed: list[Tensor],
) -> T:
    needs: set[Need] = set()

    def stays_sharded(units: Sequence[sharding.Unit]) -> bool:
        if not (may_shard and needs.isdisjoint(_NEED_WHOLE) and sharding.pays(units)):
            return False
        # Every pass then communicates, so the ranks must have as many chunks.
        return not options.chunk_size or sharding.ranks_agree(units, _rows(options))

    parameters = Parameters(options.critic_fn, options.params, stays_sharded)
    problem = make_problem(xp, objective, options, parameters.device)
    parameters.check_against(options.data_name, problem.data, any_dtype=any_dtype)
    key = xp.drawn_key(options.key)
    if parameters.lazy:
        needs.add(Need.INITIALISATION)

    def attempt(generators: Generators) -> T:
        nonlocal parameters
        if Need.EARLY_SEED in needs or Need.INITIALISATION in needs:
            generators.seed()
        if Need.INITIALISATION in needs:
            own = (p.dtype for root in parameters.roots for p in root.parameters() if p.is_floating_point())
            first = in_precision(problem, next(own, problem.data.dtype)) if any_dtype else problem
            _initialise(Sandbox(parameters, generators, needs, thawed, initialising=True), first)
            parameters = Parameters(options.critic_fn, options.params, stays_sharded)
        result = task(sandbox := Sandbox(parameters, generators, needs, thawed), problem)
        report(sandbox.seen, objective)
        return result

    while True:
        generators = Generators(key, problem.data.device)
        try:
            return ensuring(functools.partial(attempt, generators), generators.close)
        except Restart as restart:
            thawed += restart.thawed
            _set_flags(restart.thawed, True)
            if restart.need in needs and not restart.thawed:
                raise AssertionError(f"purepen twice found that {restart.need.value}.") from restart
            needs.add(restart.need)
            generators.rewind()
            if parameters.left_sharded or restart.thawed:
                parameters = Parameters(options.critic_fn, options.params, stays_sharded)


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
    if seen.kink and objective.has_gradient:
        warn_of_kink(seen.kink)


def _rows(options: Options) -> torch.Tensor:
    firsts = [next(iter(xp.flatten(data)[0]), None) for data in (options.real, options.fake)]
    return torch.tensor([sum(getattr(first, "shape", ())[:1]) for first in firsts])


def _initialise(sandbox: Sandbox, problem: Problem) -> None:
    """Run the critic once, and keep only what its lazy modules do to themselves."""
    sandbox, batch = sandbox.bound(sandbox.tensors, None, Rules(1)), problem.batches[0]
    with torch.no_grad():
        TorchCritic(sandbox, problem.evaluations[0], "batch", State()).output(batch.x, batch.arrays)
