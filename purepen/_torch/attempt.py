"""One attempt at a call: the blocks in which the critic's passes run, and what becomes of its state."""

import enum
from collections.abc import Sequence
from types import TracebackType

from torch import Tensor, nn

from purepen._torch import arrays as xp
from purepen._torch.checkpoint.blocks import Checkpoints
from purepen._torch.compat import patches, private
from purepen._torch.distributed import sharding
from purepen._torch.parameters import Parameters, submodules
from purepen._torch.random.generators import Generators
from purepen._torch.route import Route
from purepen._torch.rules.rule import is_eager
from purepen._torch.settings import TorchSettings
from purepen._torch.state.modules import Modules
from purepen._torch.state.snapshot import Snapshot, tensors_of
from purepen._torch.state.stand_ins import StandIns
from purepen._torch.traits import CriticTraits, Observations, Restart

patches.install()


class Passes(enum.Enum):
    """What a block's passes leave of their changes to the critic."""

    ORDINARY = enum.auto()
    """Every change remains, as by hand."""
    PURE = enum.auto()
    """Changes to a module's buffers and attributes are undone."""
    TRIAL = enum.auto()
    """Changes to its lists and dicts, and to `guarded` tensors, are undone too. Only purepen needs these."""


class Attempt:
    """The critic runs within `with attempt.block(passes) as attempt:`. Blocks may nest.

    Attributes:
        open: The snapshots that have yet to be restored, should an interrupt skip that.
        route: That of a pass which is differentiated twice.
        stand_ins: What the critic gets in place of the parameters' tensors. Mostly that is nothing.
        inputs: The leaves that stand for the data and options, where those are trainable.
        passes: Those of the present block. Within a trial, every block is one.
        guarded: The tensors whose values a trial puts back, besides those that a probe saw overwritten.
    """

    snapshot: Snapshot
    checkpoints: Checkpoints

    def __init__(
        self,
        parameters: Parameters,
        generators: Generators,
        settings: TorchSettings,
        traits: CriticTraits,
        modules: Modules,
    ) -> None:
        self.parameters, self.generators = parameters, generators
        self.settings, self.traits = settings, traits
        self.seen, self.modules = Observations(float16=traits.float16), modules
        self.open: list[Snapshot] = []
        self.route, self.stand_ins = Route(0), StandIns.none(parameters)
        self.inputs: list[Tensor] = []
        self.passes = Passes.ORDINARY
        self.guarded: Sequence[Tensor] = ()

    def bound(self, stand_ins: StandIns, route: Route) -> "Attempt":
        """A copy with these stand-ins and this route. Both share `seen`, `modules` and `open`."""
        attempt = self._copy()
        attempt.stand_ins, attempt.route = stand_ins, route
        return attempt

    def block(self, passes: Passes) -> "Attempt":
        attempt = self._copy()
        attempt.passes = Passes.TRIAL if self.passes is Passes.TRIAL else passes
        return attempt

    def __enter__(self) -> "Attempt":
        is_own = self.passes is Passes.ORDINARY and not (self.stand_ins.by_id or private.in_transform())
        self.snapshot, self._held = Snapshot(keeps_cached=is_own), dict[int, Tensor]()
        self.open.append(self.snapshot)
        device, is_on = self.generators.device, not self.traits.keeps_blocks
        self.checkpoints = Checkpoints(self.held, self.seen, device, is_on=is_on)
        self.first_node, self._entered = private.next_node_number(), set(self.modules.all)
        self._enter(list(self.modules.all.values()), is_first=True)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.seen.changed |= self.snapshot.restore()
        self.open.remove(self.snapshot)
        del self.snapshot, self.checkpoints
        self._held.clear()

    def _enter(self, modules: list[nn.Module], *, is_first: bool = False) -> None:
        snapshot, is_trial = self.snapshot, self.passes is Passes.TRIAL
        self.modules.prepare(snapshot, modules)
        if is_first and self.stand_ins.swaps:
            self.stand_ins.swap_in(snapshot)
        if is_first and is_trial:
            snapshot.save_values([*self.guarded, *self.seen.written.values()])
        if self.passes is not Passes.ORDINARY:
            modules = self.modules.initialised(snapshot, modules)
            snapshot.swap_in_copies(modules, besides=self.stand_ins.by_id)
            snapshot.save_containers(modules if is_trial else ())

    def saved(self) -> Snapshot:
        """A snapshot of all that a trial would put back. The critic keeps its own tensors."""
        snapshot, modules = Snapshot(), list(self.modules.all.values())
        snapshot.save(modules, copies_large=True)
        snapshot.save_containers(modules)
        snapshot.save_values(list(self.seen.written.values()))
        return snapshot

    def held(self) -> dict[int, Tensor]:
        """The critic's parameters, buffers and tensor attributes, by the address of their memory."""
        if not self._held:
            with private.function_modes_off():
                modules = list(self.modules.all.values())
                tensors = [tensor for _, _, tensor in tensors_of(modules)]
                tensors += [
                    p for m in modules for p in getattr(m, private.PARAMETERS).values() if p is not None
                ]
                tensors = [t for t in (*tensors, *self.stand_ins.tensors) if not nn.parameter.is_lazy(t)]
                self._held.update(zip(xp.addresses(tensors), tensors, strict=True))
        return self._held

    def before_write(self, parameters: list[Tensor]) -> None:
        """Have a trial put these frozen parameters back too. This is for `vmap`, where no probe has run."""
        for parameter in parameters if self.passes is Passes.TRIAL else ():
            if id(parameter) not in self.seen.written:
                self.snapshot.save_values([parameter])
                self.seen.written[id(parameter)] = parameter

    def replaces(self) -> bool:
        """Whether the forward pass itself must change. An ordinary critic's need not."""
        route = self.route
        is_special = route.differences or route.compiles or not route.order or self.traits.replaces
        has_cudnn_rnn = self.modules.recurrent and self.generators.device.type == "cuda"
        return bool(is_special or self.stand_ins.by_id or has_cudnn_rnn or not is_eager())

    def begin_pass(self) -> None:
        self._held.clear()
        for module in self.modules.scripted:
            private.forget_optimised_script(module)

    def can_rerun_blocks(self) -> bool:
        """Whether a checkpoint's block would find the critic as it first did, if torch ran it again."""
        return not (self.route.is_deferred or self.modules.have_running_state)

    def meet(self, module: nn.Module) -> None:
        """Take in a module that the critic closes over, just before it runs."""
        if id(module) not in self._entered:
            with private.function_modes_off():
                modules = [part for part in submodules([module]) if id(part) not in self._entered]
                # It is too late to put a hook on the module that is being called.
                is_lazy = private.any_lazy([module] if self.modules.initialising else modules)
                if is_lazy and not (self.traits.initialises or self.passes is Passes.ORDINARY):
                    raise Restart("initialises")
                sharding.refuse_closed_over(modules)
                self._entered.update(map(id, modules))
                self.modules.add(modules)
                self._held.clear()
                self._enter(modules)
                if self.replaces() and (forward := patches.listener()) is not None:
                    forward.needs_to_replace()

    def _copy(self) -> "Attempt":
        attempt = object.__new__(Attempt)
        vars(attempt).update(vars(self))
        return attempt
