"""The front end of `compile=True`. A call that is described as an earlier one was goes straight to its code.

The description is taken afresh at each call, so it cannot go stale. What is saved is everything that follows
from it: finding the parameters, binding a run, and choosing the code.
"""

import collections
import dataclasses
import operator
from collections.abc import Hashable

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.errors import UnsupportedCritic
from purepen._core.frameworks import is_array
from purepen._core.objectives import Objective
from purepen._core.options import Options
from purepen._core.problem import Problem, make_problem
from purepen._core.stats import Outcome
from purepen._torch import arrays as xp
from purepen._torch import attach
from purepen._torch.attempts import report
from purepen._torch.call import TorchCall, is_transformed, outcome_of
from purepen._torch.compat import private
from purepen._torch.compiled import engine
from purepen._torch.compiled.state import PythonState
from purepen._torch.delivery import delivering
from purepen._torch.distributed import libraries
from purepen._torch.engine import Engine, Result
from purepen._torch.generators import Generators
from purepen._torch.parameters import Parameters
from purepen._torch.plan import Plan
from purepen._torch.run import Run
from purepen._torch.seen import Seen
from purepen._torch.settings import Settings, ensuring

_TREES = ("params", "real", "fake", "alpha", "args", "kwargs", "fake_args", "fake_kwargs", "mask", "segments")
_NO_ARGS = ()
_trees = operator.attrgetter(*_TREES)


@dataclasses.dataclass
class Repeat:
    """How to run an entry again. Each number is a place among the problem's arrays and the critic's objects.

    Attributes:
        owed: The tensors that get a gradient. Those beyond the entry's own get None.
        objects: Those by whose numbers the entry knows what a pass changes.
    """

    entry: engine.Entry
    device: torch.device | None
    dtype: torch.dtype
    inputs: list[int]
    owed: list[int]
    objects: list[int]


_repeats: collections.OrderedDict[Hashable, Repeat] = collections.OrderedDict()


class CompiledCall(TorchCall):
    def __init__(self, objective: Objective, options: Options) -> None:
        super().__init__(objective, options)
        self._runs: list[tuple[engine.Call, engine.Entry, PythonState]] = []

    def value(self) -> Outcome:
        if not self._may_repeat or (described := self._described()) is None:
            return super().value()
        key, state = described
        if repeat := engine.recent(_repeats, key):
            return self._repeated(repeat, state)
        try:
            outcome = super().value()
            self._remember()
            return outcome
        finally:
            self._runs.clear()

    def engine(self) -> Engine:
        return self._solve

    def _solve(self, run: Run, problem: Problem, *, differentiates: bool) -> Result:
        call = engine.Call(run, problem, differentiates=differentiates)
        entry, state = call.find()
        self._runs[:] = [(call, entry, state)]
        return call.run(entry, state)

    @property
    def _may_repeat(self) -> bool:
        """Whether all that the call does is to run its code once, for the parameters' gradient."""
        objective, options = self.objective, self.options
        is_split = options.chunk_size or options.method == "vmap" or objective.reduction == "none"
        has_numbers = isinstance(options.weight, int | float) and not is_array(options.key)
        is_tracked = torch.is_grad_enabled() and not (is_transformed() or torch.is_inference_mode_enabled())
        return not is_split and has_numbers and is_tracked and objective.has_gradient

    def _described(self) -> tuple[Hashable, PythonState] | None:
        """All that the code and the places of its inputs depend on. None unless every array is a tensor."""
        objective, options = self.objective, self.options
        shapes, leaves = [], []
        for tree in _trees(options):
            found, structure = ([], tree) if tree is None or tree is _NO_ARGS else xp.flatten(tree)
            shapes.append((len(found), structure))
            leaves += found
        devices = dict.fromkeys(leaf.device.type for leaf in leaves if isinstance(leaf, Tensor))
        if any(not isinstance(leaf, Tensor) and is_array(leaf) for leaf in leaves):
            return None
        roots = options.critic_fn, options.score, *objective.functions, *leaves, *private.global_hooks()
        try:
            state = PythonState(engine.reads_of(options.critic_fn), (), roots)
        except UnsupportedCritic:  # the checks of the arguments come first
            return None
        settings: tuple[Tree, ...] = (
            *(objective.with_functions(lambda function: id), options.second_derivative, type(options.key)),
            *(*shapes, *map(xp.autocast_dtype, devices), torch.get_default_dtype()),
        )
        return (settings, state.key), state

    def _remember(self) -> None:
        """Unless the run needed more than the tensors that the description finds."""
        [(call, entry, known)] = self._runs
        run = call.attempt
        if run.parameters.units or run.modules.wrappers.found or run.modules.sparse:
            return
        if (described := self._described()) is None:  # again, since compiling has taught it more names
            return
        key, state = described
        places = {
            id(item): n
            for n, item in reversed([*enumerate([*engine.arrays_of(call.problem), *state.objects()])])
        }
        inputs = call.inputs(known, entry.stood_in)
        owed = [inputs[n] for n in entry.leaves] or [
            tensor for tensor in run.stand_ins.tensors if tensor.requires_grad
        ]
        wanted = [inputs[n] for n in entry.used], owed, call.objects(known) if any(entry.changes) else ()
        if all(id(item) in places for items in wanted for item in items):
            numbers = ([places[id(item)] for item in items] for items in wanted)
            engine.remember(_repeats, key, Repeat(entry, run.parameters.device, call.dtype, *numbers))

    def _repeated(self, repeat: Repeat, state: PythonState) -> Outcome:
        objective, options, entry = self.objective, self.options, repeat.entry
        problem = make_problem(xp, objective, options, repeat.device)
        key, device = xp.drawn_key(options.key), problem.data.device
        arrays = engine.arrays_of(engine.in_tensors(problem, repeat.dtype))
        found: list[Tree] = [*arrays, *(state.objects() if repeat.objects else state.tensors)]
        owed, generators = [found[n] for n in repeat.owed], Generators(key if entry.draws else None, device)
        libraries.refuse_private_optimiser(owed)

        def run() -> list[Tensor]:
            generators.seed()
            return entry.outputs([found[n] for n in repeat.inputs], device)

        outputs = ensuring(run, generators.close)
        result, seen = entry.result(outputs, [found[n] for n in repeat.objects]), Seen(**entry.findings)
        outcome = Outcome(*result[:2])
        if objective.advances_state:
            outcome = outcome_of(
                Run(Parameters(options.critic_fn, options.params), generators, Settings(), Plan()),
                problem,
                result,
            )
        report(seen, objective)
        if not owed:
            return outcome
        stored = attach.Stored(list(outputs[: len(entry.leaves)]))
        pullback = stored if outcome.update is None else delivering(outcome.update, stored)
        linked = attach.may_have_gradients(stored, len(owed))
        return Outcome(attach.attach(outcome.value, owed, pullback, linked), *outcome[1:])
