"""What a pass does in place of FSDP2's hooks: gather a unit's parameters, and keep nothing of them after."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from purepen._core.arrays import Tree
from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.compat import fsdp, private
from purepen._torch.libraries import Overrides
from purepen._torch.parameters import Parameters, submodules
from purepen._torch.sandbox.tensors import Tensors
from purepen._torch.sharding import Unit, is_sharded
from purepen._torch.tape.checkpoints import Checkpoints
from purepen._torch.tape.recorder import Recorder, Span


class Units:
    """Each unit but the outermost is a checkpoint, whose first op is the gathering.

    `shards` holds this rank's part of each parameter, by its id, unless they were all gathered beforehand.
    """

    def __init__(
        self,
        parameters: Parameters,
        shards: dict[int, Tensor],
        tensors: Tensors,
        recorder: Recorder,
        checkpoints: Checkpoints,
    ) -> None:
        self._parameters, self._shards, self._tensors = parameters, shards, tensors
        self._recorder, self._checkpoints = recorder, checkpoints
        self._open: dict[int, list[tuple[Span | None, dict[int, Tensor | None]]]] = {}

    def overrides(self, aside: Function) -> Overrides:
        """Each sharded module's tables of hooks, with ours in the places of FSDP2's. See `Pass.aside`."""
        sharded = [module for module in self._parameters.modules if is_sharded(module)]
        has_root = set(map(id, sharded)) <= set(map(id, submodules(sharded[:1])))
        found: Overrides = []
        for module in sharded:
            units = [unit for unit in self._parameters.units if module in unit.group.modules]
            is_kept = not (self._shards and units) or (has_root and module is sharded[0])
            hooks = (
                functools.partial(self._before, aside, units, is_kept),
                functools.partial(self._after, aside),
            )
            tables = {
                table: {
                    key: ours if fsdp.is_hook(hook) else hook for key, hook in getattr(module, table).items()
                }
                for table, ours in zip(private.FORWARD_HOOKS, hooks, strict=True)
            }
            found.append((module, dict(tables)))
        return found

    def _before(
        self, aside: Function, units: Sequence[Unit], is_kept: bool, module: nn.Module, *arguments: Tree
    ) -> Tree:
        arguments = _cast(arguments, fsdp.casts(module)[0])
        span, wholes = None if is_kept else self._checkpoints.begin(), dict[int, Tensor]()
        for unit in units:
            wholes.update(zip(map(id, unit.parameters), aside(self._wholes, unit), strict=True))
        self._open.setdefault(id(module), []).append((span, self._tensors.swap(wholes)))
        return arguments

    def _after(self, aside: Function, module: nn.Module, args: object, output: Tree) -> Tree:
        span, before = self._open[id(module)].pop()
        self._tensors.swap(before)
        return aside(self._checkpoints.end, span, _cast(output, fsdp.casts(module)[1]))

    def _wholes(self, unit: Unit) -> Sequence[Tensor]:
        first = unit.parameters[0]
        dtype = unit.group.param_dtype(first) if xp.is_float(first) else None
        if self._shards:
            shards = [self._shards[id(parameter)] for parameter in unit.parameters]
            return self._recorder.call(functools.partial(unit.gathered, dtype=dtype), *shards)
        wholes = map(self._tensors.current, unit.parameters)
        return self._recorder.call(lambda *wholes: _cast(wholes, dtype), *wholes)


def _cast(tree: Tree, dtype: torch.dtype | None) -> Tree:
    if dtype is None:
        return tree
    return private.pytree.tree_map(lambda leaf: xp.cast(leaf, dtype) if xp.is_float(leaf) else leaf, tree)
