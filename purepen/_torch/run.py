"""One attempt at a call: run the critic as it is, under the rules, and put it back."""

from types import TracebackType
from typing import TypeVar

from torch import Tensor, nn

from purepen._core.arrays import Tree
from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.checkpoint.blocks import Checkpoints
from purepen._torch.compat import patches, private
from purepen._torch.distributed import sharding
from purepen._torch.distributed.units import Units
from purepen._torch.generators import Generators
from purepen._torch.mode import Mode
from purepen._torch.modules import Modules
from purepen._torch.parameters import Parameters, submodules
from purepen._torch.plan import Again, Plan, Rules
from purepen._torch.restore import stashes
from purepen._torch.restore.snapshot import Snapshot
from purepen._torch.restore.state import State
from purepen._torch.seen import Seen
from purepen._torch.settings import Settings
from purepen._torch.stand_ins import StandIns, Substituting

T = TypeVar("T")

patches.install()


class Run:
    """`with run.restored() as run:` allows passes. As the block ends the critic is put back, and `state` set.

    Attributes:
        open: The snapshots that have yet to be restored, should an interrupt skip that.
        rules: Those of a pass that is differentiated twice.
        stand_ins: What the critic gets in place of the parameters' tensors. Mostly that is nothing.
        inputs: The leaves that stand for the data and options, where those are trainable.
        is_lone: Whether the critic sees one sample at a time.
        is_replica: Whether the passes are extra ones without a graph, made for their state alone.
        keeps_values: Whether `state` has the overwritten tensors' new values, even if no one is owed them.
        used: What the passes returned, if it matters whether they stored anything else.
    """

    snapshot: Snapshot
    checkpoints: Checkpoints
    state: State

    def __init__(
        self,
        parameters: Parameters,
        generators: Generators,
        settings: Settings,
        plan: Plan,
        *,
        is_first: bool = False,
    ) -> None:
        """The `is_first` pass of lazy modules is to initialise them."""
        self.parameters, self.generators, self.settings, self.plan = parameters, generators, settings, plan
        self.seen = Seen(float16=plan.float16)
        self.modules = Modules(parameters.modules, initialising=is_first)
        self.open: list[Snapshot] = []
        self.rules, self.stand_ins = Rules(0), StandIns.none(parameters)
        self.used: stashes.Used | None = None
        self.inputs: list[Tensor] = []
        self.is_lone = self.is_replica = self.keeps_values = False

    def bound(self, stand_ins: StandIns, rules: Rules) -> "Run":
        """It shares all that this one has learnt, and will learn."""
        run = self._copy()
        run.stand_ins, run.rules = stand_ins, rules
        return run

    def restored(self, *, keeps_state: bool = False) -> "Run":
        run = self._copy()
        run.used = stashes.Used() if keeps_state else None
        return run

    def __enter__(self) -> "Run":
        self.snapshot = Snapshot(self.stand_ins.guarded, self.stand_ins.origins)
        self.open.append(self.snapshot)
        self.checkpoints = Checkpoints(self.snapshot, self.seen, self.generators.device)
        self.first_node, self._entered = private.next_node_number(), set(self.modules.all)
        self.modules.enter(self.snapshot, list(self.modules.all.values()))
        if self.stand_ins.swaps:
            self.stand_ins.swap_in(self.snapshot)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.state = self.snapshot.restore() if error else self.put_back()
        self.open.remove(self.snapshot)
        del self.snapshot, self.checkpoints
        self.used = None

    def put_back(self) -> State:
        """What the passes have changed, which is now as before again."""
        seen, written = self.seen, self.snapshot.written()
        state = self.snapshot.restore(keeps_values=self.keeps_values or self.used is not None)
        if written:
            seen.written.update(written)
        if state.flags:
            seen.thawed.update(parameter for parameter, flag in state.flags.items() if flag)
        if state.edits and self.used is not None:
            state.edits = [edit for edit in state.edits if edit.key not in private.RNN_CACHES]
            if edit := stashes.unused_loss(state, seen, self.first_node, self.used, is_lone=self.is_lone):
                seen.stash = seen.stash or stashes.name_of(edit.box, edit.key, self.modules.all.values())
            if self.is_replica:
                stashes.mark_spent(state, seen)
        seen.changed |= bool(state or written)
        return state

    def rewind(self) -> None:
        """Put the critic back, to run it again in the same block."""
        self.put_back()
        self.checkpoints = Checkpoints(self.snapshot, self.seen, self.generators.device)
        self.modules.prepare(self.snapshot, list(self.modules.all.values()))
        self.stand_ins.swap_in(self.snapshot)

    def mode(self, order: int, *, finds_modules: bool = False) -> Mode:
        """That of a pass which will be differentiated `order` times. The pass runs in its `with` block."""
        rules, plan = self.rules, self.plan
        if rules.order and (order != rules.order or plan.inner_gradient or plan.keeps_graph):
            recomputes = rules.recomputes and not plan.keeps_graph
            rules = rules._replace(order=3 if plan.inner_gradient else order, recomputes=recomputes)
        if finds_modules:
            self.settings.find_modules()
        for module in self.modules.scripted:
            private.forget_optimised_script(module)
        if not self.stand_ins.by_id:
            return Mode(self, rules, finds_modules=finds_modules)
        mode = Substituting(self, rules, finds_modules=finds_modules)
        mode.stand_ins = dict(self.stand_ins.by_id)
        if self.parameters.units:
            Units(mode, self.stand_ins.shards).replace_hooks()
        return mode

    def watched(self, function: Function, *, guards_scores: bool) -> Function:
        """A loss of the user's. It sees the critic as the passes left it, and may change it too."""

        def own(tensor: Tensor) -> Tensor:
            """A leaf cannot be overwritten, and a small tensor is cheap to guard from that."""
            return tensor.clone() if tensor.is_leaf or (guards_scores and xp.is_small(tensor)) else tensor

        def as_a_pass(*given: Tree) -> Tree:
            given = xp.tree_map(own, given)
            with self.mode(1) as mode:
                found = function(*given)
            value, aux = mode.returned(found)
            if self.used is not None and self.rules.order:  # the oracle follows no tensor from another pass
                self.used.add(value)
            return value, aux

        return as_a_pass

    def meet(self, module: nn.Module) -> None:
        """One that the critic closes over, just before it runs."""
        if id(module) not in self._entered:
            with private.function_modes_off():
                modules = [part for part in submodules([module]) if id(part) not in self._entered]
                if private.any_lazy(modules) and not self.plan.initialises:
                    raise Again("initialises")
                sharding.refuse_closed_over(modules)
                self._entered.update(map(id, modules))
                self.modules.all.update(zip(map(id, modules), modules, strict=True))
                self.modules.enter(self.snapshot, modules)

    def _copy(self) -> "Run":
        run = object.__new__(Run)
        vars(run).update(vars(self))
        return run
