"""What a pass does in place of FSDP2's hooks: gather a unit's parameters, and keep nothing of them after."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from purepen._core.arrays import Tree
from purepen._torch import arrays as xp
from purepen._torch.checkpoint.recorder import Span
from purepen._torch.compat import fsdp, patches, private
from purepen._torch.distributed.sharding import Unit, is_sharded
from purepen._torch.forward.substituting import Substituting
from purepen._torch.parameters import submodules


class Units:
    """Hooks that make each unit but the outermost a checkpoint, whose first op is the gathering.

    `shards` holds this rank's part of each parameter, by its id, unless they were all gathered beforehand.
    """

    def __init__(self, mode: Substituting, shards: dict[int, Tensor]) -> None:
        self._mode, self._parameters, self._shards = mode, mode.attempt.parameters, shards
        self._recorder, self._checkpoints = mode.recorder, mode.attempt.checkpoints
        self._open: dict[int, list[tuple[Span | None, dict[int, Tensor | None]]]] = {}

    def replace_hooks(self) -> None:
        """Put our hooks in the places of FSDP2's, until the critic is put back."""
        sharded = [module for module in self._parameters.modules if is_sharded(module)]
        has_root = set(map(id, sharded)) <= set(map(id, submodules(sharded[:1])))
        for module in sharded:
            units = [unit for unit in self._parameters.units if module in unit.group.modules]
            is_kept = not (self._shards and units) or (has_root and module is sharded[0])
            hooks = functools.partial(self._before, units, is_kept), functools.partial(self._after)
            for name, ours in zip(private.FORWARD_HOOKS, hooks, strict=True):
                for key, hook in list((table := getattr(module, name)).items()):
                    if fsdp.is_its_own(hook) or isinstance(
                        getattr(getattr(hook, "func", None), "__self__", None), Units
                    ):
                        self._mode.attempt.snapshot.override(table, key, ours)

    def _before(
        self, units: Sequence[Unit], is_kept: bool, module: nn.Module, args: Tree, kwargs: Tree
    ) -> Tree:
        device = None if any(self._open.values()) else fsdp.input_device(module)
        mode, arguments = self._mode, _cast(fsdp.moved(args, kwargs, device), fsdp.casts(module)[0])
        span, wholes = None if is_kept else self._checkpoints.begin(mode.route), dict[int, Tensor]()
        for unit in units:
            wholes.update(zip(map(id, unit.parameters), patches.unheard(self._wholes, unit), strict=True))
        self._open.setdefault(id(module), []).append((span, {key: mode.stand_ins[key] for key in wholes}))
        mode.stand_ins.update(wholes)
        return arguments

    def _after(self, module: nn.Module, args: object, output: Tree) -> Tree:
        span, before = self._open[id(module)].pop()
        self._mode.stand_ins.update(before)
        return patches.unheard(self._checkpoints.end, span, _cast(output, fsdp.casts(module)[1]))

    def _wholes(self, unit: Unit) -> Sequence[Tensor]:
        first = unit.parameters[0]
        dtype = unit.group.param_dtype(first) if xp.is_float(first) else None
        if self._shards:
            shards = [self._shards[id(parameter)] for parameter in unit.parameters]
            return self._recorder.call(functools.partial(unit.gathered, dtype=dtype), *shards)
        wholes: xp.Arguments = [self._mode.stand_ins[id(parameter)] for parameter in unit.parameters]
        return self._recorder.call(lambda *wholes: _cast(wholes, dtype), *wholes)


def _cast(tree: Tree, dtype: torch.dtype | None) -> Tree:
    if dtype is None:
        return tree
    return fsdp.each_tensor(lambda tensor: xp.cast(tensor, dtype) if xp.is_float(tensor) else tensor, tree)
