"""The modules that a call runs, and what some kinds of module need of it."""

import functools
import itertools
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from purepen._torch.compat import private
from purepen._torch.compat.features import find
from purepen._torch.distributed import ddp, libraries
from purepen._torch.restore.snapshot import Snapshot

SCRIPTED = find("jit.ScriptModule", ())


class Modules:
    """Those that a function closes over join as they run.

    Attributes:
        sparse: The weights whose gradients are to be sparse.
    """

    def __init__(self, modules: Sequence[nn.Module], *, initialising: bool = False) -> None:
        self.all, self._initialising = dict(zip(map(id, modules), modules, strict=True)), initialising
        self.sparse: set[Tensor] = set()
        self.wrappers, self.scripted = ddp.Wrappers(), set[nn.Module]()

    def enter(self, snapshot: Snapshot, modules: Sequence[nn.Module]) -> None:
        """Add them to the snapshot, ready to run. What a lazy module does to itself is to last."""
        lazy = list(filter(private.is_lazy, modules)) if self._initialising else []
        snapshot.add([module for module in modules if module not in lazy] if lazy else modules)
        for module in lazy:
            for buffer in module.buffers(recurse=False):
                if not nn.parameter.is_lazy(buffer):
                    snapshot.guard(buffer)
        self.prepare(snapshot, modules)

    def prepare(self, snapshot: Snapshot, modules: Sequence[nn.Module]) -> None:
        """What those of some kinds need, until the snapshot is next restored."""
        overrides = libraries.overrides(modules)
        special = set(filter(_is_special, set(map(type, modules))))
        for module in [module for module in modules if type(module) in special] if special else ():
            if isinstance(module, DistributedDataParallel):
                self.wrappers.add([module])
                overrides.append((module, ddp.SILENCERS))
            elif isinstance(module, SCRIPTED):
                self.scripted.add(module)
                private.forget_optimised_script(module)
                snapshot.add_unseen(module)
            elif isinstance(module, nn.DataParallel):
                for part in module.modules() if len(module.device_ids) > 1 else ():
                    snapshot.add_unseen(part)
            elif module.sparse:
                self.sparse.update(module.parameters(recurse=False))
        for module, attributes in overrides:
            for name, value in attributes.items():
                snapshot.override(vars(module), name, value)

    @property
    def have_hooks(self) -> bool:
        """Whether one may carry a module's output out of the call."""
        tables = map(dict.get, map(vars, self.all.values()), itertools.repeat(private.FORWARD_HOOKS[1]))
        return any(tables) or bool(private.global_hooks())


@functools.lru_cache(1024)
def _is_special(kind: type) -> bool:
    return issubclass(
        kind, (DistributedDataParallel, SCRIPTED, nn.DataParallel, nn.Embedding, nn.EmbeddingBag)
    )
