"""The modules that a call runs, and what some kinds of module need of it."""

import functools
import itertools
import operator
from collections.abc import Sequence

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.nn.parallel import DistributedDataParallel

from purepen._torch.compat import private
from purepen._torch.distributed import ddp, libraries
from purepen._torch.state.snapshot import Snapshot

_name_of = operator.attrgetter("__name__")
_SPECIAL = frozenset((DistributedDataParallel, ScriptModule, nn.RNNBase, nn.Embedding, nn.EmbeddingBag))


class Modules:
    """The modules of a call. Those that a function closes over join as they run.

    Args:
        advances: Whether the call leaves them a new state.
        is_first: Whether it is the critic's first call, which is the likeliest to start again.
        initialising: Whether the lazy ones may initialise themselves in a pass that is undone.

    Attributes:
        at_start: Their state as the call found it, if it `advances` that.
        recurrent: Whether one is a recurrent layer.
        sparse: The weights whose gradients are to be sparse.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        *,
        advances: bool = False,
        is_first: bool = False,
        initialising: bool = False,
    ) -> None:
        self._advances, self._is_first, self.initialising = advances, is_first, initialising
        self.all: dict[int, nn.Module] = {}
        self.class_names: set[str] = set()
        self.recurrent, self._lazy = False, list[nn.Module]()
        self.sparse: set[Tensor] = set()
        self.wrappers, self.scripted = ddp.Wrappers(), set[nn.Module]()
        self.at_start = Snapshot()
        self.add(modules)

    def add(self, modules: Sequence[nn.Module]) -> None:
        modules = [module for module in modules if id(module) not in self.all] if self.all else modules
        self.all.update(zip(map(id, modules), modules, strict=True))
        self.class_names.update(map(_name_of, set(map(type, modules))))
        for module in _special(modules):
            if isinstance(module, DistributedDataParallel):
                self.wrappers.add(module, broadcasts=self._advances)
            elif isinstance(module, ScriptModule):
                self.scripted.add(module)
            elif isinstance(module, nn.RNNBase):
                self.recurrent = True
            elif module.sparse:
                self.sparse.update(module.parameters(recurse=False))
        if private.any_lazy(modules):
            self._lazy += filter(private.is_lazy, modules)
            modules = list(itertools.filterfalse(private.is_lazy, modules))
        if self._advances:
            self.at_start.save(modules, copies_large=self._is_first)

    def initialised_any(self) -> bool:
        """Whether a lazy one has drawn its weights since it was added."""
        return not all(map(private.is_lazy, self._lazy))

    def prepare(self, snapshot: Snapshot, modules: Sequence[nn.Module]) -> None:
        """Give those of some kinds the attributes that they need, until the snapshot is restored."""
        overrides = libraries.overrides(modules) + [(m, ddp.silencers(m)) for m in self.wrappers.found]
        for module, attributes in overrides:
            for name, value in attributes.items():
                snapshot.override(vars(module), name, value)
        for module in self.scripted:
            private.forget_optimised_script(module)

    def initialised(self, snapshot: Snapshot, modules: list[nn.Module]) -> list[nn.Module]:
        """The modules whose state can be saved now. A lazy one of torch's follows once initialised."""
        if not (self.initialising and self._lazy):
            return modules

        def follow(module: nn.Module, args: object) -> None:
            del getattr(module, private.FORWARD_HOOKS[0])[id(snapshot)]
            snapshot.swap_in_copies([module])

        for module in filter(private.is_lazy, modules):
            if hooks := getattr(module, private.FORWARD_HOOKS[0]):
                snapshot.override(hooks, id(snapshot), follow)
        return list(itertools.filterfalse(private.is_lazy, modules))

    @functools.cached_property
    def have_running_state(self) -> bool:
        """Whether a pass advances a norm's running statistics, or a spectral norm's vectors."""
        names = (name for m in self.all.values() if m.training for name in getattr(m, private.BUFFERS).keys())  # noqa: SIM118 (TorchScript's)
        return any(name.endswith(("running_mean", "_u")) for name in names)

    @property
    def have_hooks(self) -> bool:
        """Whether one may carry a module's output out of the call."""
        tables = map(dict.get, map(vars, self.all.values()), itertools.repeat(private.FORWARD_HOOKS[1]))
        return any(tables) or bool(private.global_hooks())


def _special(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The answer is not cached: a parametrised module's class would keep the module alive."""
    kinds = {kind for kind in set(map(type, modules)) if not _SPECIAL.isdisjoint(kind.__mro__)}
    return [module for module in modules if type(module) in kinds] if kinds else []
