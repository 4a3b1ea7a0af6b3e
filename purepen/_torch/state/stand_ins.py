"""The tensors that the critic gets in place of its own. The default call has none.

They are for a dict of `params`, `torch.func`'s parameters, FSDP2's gathered ones and `crosscheck`.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from purepen._torch.arrays import Argument
from purepen._torch.compat import private
from purepen._torch.parameters import Parameters
from purepen._torch.state.snapshot import Snapshot, Table


class StandIns(NamedTuple):
    """What the critic runs on.

    Attributes:
        tensors: One for each of `Parameters.tensors`.
        leading: What precedes `x` in the critic's call.
        origins: The caller's tensor for each that we made, which is owed its gradient.
        by_id: What ops receive for the modules' tensors. None is for one that stays sharded.
        shards: This rank's part of each of those.
        swaps: The modules' entries that are replaced too, for the code that no mode sees.
        asked: The tensors whose gradients are wanted. None is for every trainable one that the critic uses.
    """

    tensors: Sequence[Tensor]
    leading: tuple[object, ...]
    origins: dict[Tensor, Tensor]
    by_id: dict[int, Tensor | None]
    shards: dict[int, Tensor]
    swaps: list[tuple[Table, str, Argument]]
    asked: set[Tensor] | None = None

    @staticmethod
    def none(parameters: Parameters) -> "StandIns":
        return StandIns(parameters.tensors, parameters.leading(parameters.tensors), {}, {}, {}, [])

    @staticmethod
    def of(parameters: Parameters, tensors: Sequence[Tensor]) -> "StandIns":
        """Stand-ins that are `tensors` themselves."""
        pairs = [
            (own, t)
            for own, t in zip(parameters.held(), tensors, strict=True)
            if own is not None and own is not t
        ]
        by_id: dict[int, Tensor | None] = {id(own): tensor for own, tensor in pairs}
        swaps = _entries(parameters.modules, {key: by_id[key] for key in parameters.replaced if key in by_id})
        for module in parameters.modules if swaps else ():
            if isinstance(module, nn.RNNBase):  # on a GPU it would ask for the new entries' memory
                swaps.append((vars(module), "flatten_parameters", lambda: None))
        shards = {key: shard for key in parameters.left_sharded if (shard := by_id[key]) is not None}
        origins = {t: given for t, given in zip(tensors, parameters.tensors, strict=True) if t is not given}
        return StandIns(
            tensors, parameters.leading(tensors), origins, by_id | dict.fromkeys(shards), shards, swaps
        )

    @staticmethod
    def as_leaves(
        parameters: Parameters, wanted: Sequence[bool] | None, dtype: torch.dtype | None = None
    ) -> "StandIns":
        """Stand-ins with a leaf for each tensor that is none, or lacks the gradient that is `wanted`.

        Where gradients are returned, a function's `params` count apart from its other ways to them.
        """
        tensors, is_plain = parameters.tensors, not (parameters.given or parameters.units or dtype)
        if is_plain and not any(map(Tensor.is_inference, tensors)):
            found = StandIns.none(parameters)
        else:
            leaves = list(tensors)
            for index, (own, tensor) in enumerate(zip(parameters.held(), tensors, strict=True)):
                want = tensor.requires_grad if wanted is None else wanted[index]
                is_own = (own is tensor and index >= parameters.given) or (own is None and wanted is None)
                serves = (
                    (is_own or own is tensor)
                    and tensor.is_leaf
                    and (is_own or tensor.requires_grad or not want)
                )
                if dtype or tensor.is_inference() or not serves:
                    leaves[index] = leaf_for(tensor, requires_grad=want, dtype=dtype, like=own)
            found = StandIns.of(parameters, leaves)
            found.origins.update((leaf, t) for leaf, t in zip(leaves, tensors, strict=True) if leaf is not t)
        if wanted is None:
            return found
        frozen = found.tensors[parameters.given :] if parameters.asks_for_modules and any(wanted) else ()
        return found._replace(asked={*itertools.compress(found.tensors, wanted), *frozen})  # which may thaw

    def widened(
        self, modules: Sequence[nn.Module], others: Sequence[Tensor], dtype: torch.dtype
    ) -> "StandIns":
        """A copy with leaves of that dtype for the `others` too, which also go into TorchScript's tables."""
        for tensor in others:
            if id(tensor) not in self.by_id and tensor not in self.origins:
                self.by_id[id(tensor)] = leaf = leaf_for(
                    tensor, requires_grad=tensor.requires_grad, dtype=dtype
                )
                self.origins[leaf] = tensor
        scripted = [module for module in modules if isinstance(module, torch.jit.ScriptModule)]
        return self._replace(swaps=self.swaps + _entries(scripted, self.by_id))

    def swap_in(self, snapshot: Snapshot) -> None:
        for table, name, tensor in self.swaps:
            snapshot.override(table, name, tensor)


def leaf_for(
    tensor: Tensor, *, requires_grad: bool, dtype: torch.dtype | None = None, like: Tensor | None = None
) -> Tensor:
    """A leaf with its values and none of its history or hooks. It has the class and attributes of `like`."""
    leaf, like = tensor.data, tensor if like is None else like  # `.data` has a version counter of its own
    if dtype is not None and leaf.is_floating_point():
        leaf = leaf.to(dtype)
    if leaf.is_inference():
        leaf = leaf.clone()
    if issubclass(type(like), nn.Parameter) and type(leaf) is Tensor:
        leaf = leaf.as_subclass(type(like))
    vars(leaf).update(vars(like) | vars(leaf))
    return leaf.requires_grad_(requires_grad)


def _entries(
    modules: Sequence[nn.Module], by_id: dict[int, Tensor | None]
) -> list[tuple[Table, str, Argument]]:
    found = []
    for module in modules if by_id else ():
        for table in getattr(module, private.PARAMETERS), getattr(module, private.BUFFERS):
            for name, own in table.items():
                if (tensor := by_id.get(id(own))) is not None:
                    if vars(own).keys() - vars(tensor).keys():  # as the critic may have put on its weights
                        tensor = tensor.view_as(tensor)
                        vars(tensor).update(vars(own))
                    found.append((table, name, tensor))
    return found
