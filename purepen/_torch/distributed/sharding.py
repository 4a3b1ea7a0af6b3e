"""FSDP2's sharded parameters: gathered a unit at a time, and their gradients sharded again.

Its own hooks will not do, since they know of one backward pass, which must accumulate into `.grad`.
"""

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn

from purepen._core.errors import UnsupportedCritic
from purepen._core.frameworks import is_instance
from purepen._torch import arrays as xp
from purepen._torch.arrays import Context
from purepen._torch.attach import Pullback
from purepen._torch.compat import fsdp
from purepen._torch.distributed.ddp import refused

DTensor: TypeAlias = Any
_PLAIN = {Tensor, nn.Parameter}
FSDP = "torch.distributed.fsdp"


@dataclasses.dataclass(eq=False)
class Unit:
    """The parameters of one `fully_shard` call that travel together, being of one dtype and trainability."""

    group: fsdp.Group
    parameters: list[DTensor]

    @property
    def mesh(self) -> Any:
        return self.parameters[0].device_mesh

    def gathered(self, *shards: Tensor, dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
        """The whole parameters, from the sharded ones or from this rank's part of each."""
        return PurepenGather.apply(self, dtype or shards[0].dtype, *shards)

    def layout(self) -> list[tuple[int, torch.Size, int]]:
        """Each parameter's sharded axis, its shape with that axis first, and a padded shard's size."""
        found, ranks = [], self.mesh.size(-1)
        for parameter in self.parameters:
            shape, axis = list(parameter.shape), parameter.placements[-1].dim
            shape.insert(0, shape.pop(axis))
            found.append((axis, torch.Size(shape), math.ceil(shape[0] / ranks) * math.prod(shape[1:])))
        return found


class PurepenGather(torch.autograd.Function):
    """Gathers a unit in one collective. Its backward averages the gradient over the ranks in another."""

    @staticmethod
    def forward(ctx: Context, unit: Unit, dtype: torch.dtype, *shards: Tensor) -> tuple[Tensor, ...]:
        ctx.unit, ctx.is_local = unit, not _is_dtensor(shards[0])
        ctx.set_materialize_grads(False)
        parts, layout = [s if ctx.is_local else fsdp.local(s) for s in shards], unit.layout()
        ctx.shapes, ctx.like = [part.shape for part in parts], parts[0].new_empty(0)
        sizes = [size for _, _, size in layout]
        mine = parts[0].new_zeros(sum(sizes), dtype=dtype)
        for part, (axis, _, _), place in zip(parts, layout, mine.split(sizes), strict=True):
            place[: part.numel()] = part.movedim(axis, 0).flatten()
        every = mine.new_empty((unit.mesh.size(-1), len(mine)))
        unit.group.all_gather(every.view(-1), mine, unit.mesh.get_group(unit.mesh.ndim - 1))
        wholes = tuple(
            _copied(columns.flatten()[: shape.numel()].view(shape).movedim(0, axis), dtype)
            for columns, (axis, shape, _) in zip(every.split(sizes, 1), layout, strict=True)
        )
        _free(mine, every)
        return wholes

    @staticmethod
    def backward(ctx: Context, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        unit: Unit = ctx.unit
        if not ctx.is_local and not unit.group.only_averages:
            unit.group.hold(unit.parameters, gradients)
            return (None,) * (2 + len(gradients))
        layout, mesh = unit.layout(), unit.mesh
        sizes, dtype = [size for _, _, size in layout], unit.group.reduce_dtype or ctx.like.dtype
        every = ctx.like.new_zeros((mesh.size(-1), sum(sizes)), dtype=dtype)
        for gradient, (axis, _, size), columns in zip(gradients, layout, every.split(sizes, 1), strict=True):
            parts = () if gradient is None else gradient.detach().movedim(axis, 0).flatten().split(size)
            for row, part in zip(columns, parts, strict=False):
                row[: len(part)] = part
        # Divided here and summed: asked for an average, some versions of gloo silently give the sum.
        mine = _own_row_of_sum(
            every.div_(unit.group.divide_factor or mesh.size()), mesh.get_group(mesh.ndim - 1)
        )
        for replicas in range(mesh.ndim - 1):
            dist.all_reduce(mine, group=mesh.get_group(replicas))
        found = [
            _copied(part[: own.numel()].view(own[axis], *shape[1:]).movedim(0, axis), ctx.like.dtype)
            for part, own, (axis, shape, _) in zip(mine.split(sizes), ctx.shapes, layout, strict=True)
        ]
        _free(mine, every)
        return None, None, *(found if ctx.is_local else map(fsdp.sharded_like, found, unit.parameters))


def units_of(modules: Sequence[nn.Module]) -> list[Unit]:
    """The modules' units, outermost first. Their parameters are put in their sharded, trainable form."""
    if FSDP not in sys.modules or not any(map(_is_fsdps, set(map(type, modules)))):
        return []
    if any(is_instance(module, FSDP, "FullyShardedDataParallel") for module in modules):
        raise refused("FullyShardedDataParallel, the first FSDP,")
    units: dict[object, Unit] = {}
    for group in fsdp.groups([module for module in modules if is_sharded(module)]):
        if group.offloads:
            raise refused("fully_shard with an offload policy,")
        for parameter in group.parameters:
            *replicas, shard = parameter.placements
            if not shard.is_shard() or not all(part.is_replicate() for part in replicas):
                raise refused("a tensor-parallel layout,")
            key = id(group), parameter.dtype, group.param_dtype(parameter), parameter.requires_grad
            units.setdefault(key, Unit(group, [])).parameters.append(parameter)
    return list(units.values())


def in_place_of(parameters: Sequence[Tensor], units: Sequence[Unit], *, whole: bool) -> list[Tensor]:
    """Plain tensors, which pass their gradient on: each sharded parameter `whole`, or this rank's part."""
    for unit in units:
        if not unit.group.only_averages:
            unit.group.prepare_to_hold()
    plain = {
        id(parameter): tensor
        for unit in units
        for parameter, tensor in zip(
            unit.parameters,
            unit.gathered(*unit.parameters) if whole else map(fsdp.local, unit.parameters),
            strict=True,
        )
    }
    found = [plain.get(id(parameter), parameter) for parameter in parameters]
    refuse_dtensors(found)
    return found


def refuse_dtensors(tensors: Sequence[Tensor]) -> None:
    if not set(map(type, tensors)) <= _PLAIN and any(map(_is_dtensor, tensors)):
        raise refused("a tensor-parallel layout, or sharded parameters without their fully_shard module,")


def pays(units: Sequence[Unit]) -> bool:
    """Whether to gather one at a time. Any reduction but an average is FSDP2's, of whole gradients."""
    size = sum(parameter.numel() for unit in units for parameter in unit.parameters)
    several = len({id(unit.group) for unit in units}) > 1
    return several and size >= xp.SMALL and all(unit.group.only_averages for unit in units)


def ranks_agree(units: Sequence[Unit], numbers: Tensor) -> bool:
    """Whether every rank has these `numbers`. It waits for them all."""
    mesh = units[0].mesh
    both = torch.stack([numbers, -numbers]).to(mesh.device_type, torch.float64)
    for axis in range(mesh.ndim):
        dist.all_reduce(both, dist.ReduceOp.MAX, group=mesh.get_group(axis))
    return not bool((both[0] > -both[1]).any())


def in_step(pullback: Pullback, units: Sequence[Unit], *, is_averaged: bool) -> Pullback:
    """A pullback that also does FSDP2's part. A gradient that `is_averaged` needs one cotangent for all."""

    def checked(cotangent: Tensor | None, *, again: bool) -> list[Tensor | None]:
        if is_averaged and cotangent is not None and not ranks_agree(units, cotangent):
            raise ValueError(
                "Under fully_shard, purepen averages its gradient over the ranks during the call, but they "
                "then multiplied the result by different numbers. Give each rank's factor as weight=, and "
                'in a loss of your own; or use reduction="none".'
            )
        if is_averaged and any(unit.group.has_more_to_reduce for unit in units):
            raise ValueError(
                "Under fully_shard, purepen averaged its gradient over the ranks during the call, but FSDP2 "
                "has since been given an all-reduce hook, a collective of yours, or a gradient under "
                "set_requires_all_reduce(False). Make the call after that."
            )
        for unit in units:
            unit.group.flush_after_backward()
        return pullback(cotangent, again=again)

    return checked


def refuse_closed_over(modules: Sequence[nn.Module]) -> None:
    if any(map(is_sharded, modules)):
        raise UnsupportedCritic(
            "A fully_shard module must be passed as critic_fn or as params, so that its parameters can be "
            "gathered; this one is only closed over. Write penalty(lambda D, x: D(x), D, ...)."
        )


def _is_fsdps(kind: type) -> bool:
    return issubclass(kind, (sys.modules[FSDP].FSDPModule, sys.modules[FSDP].FullyShardedDataParallel))


def is_sharded(module: nn.Module) -> bool:
    return is_instance(module, FSDP, "FSDPModule")


def _own_row_of_sum(rows: Tensor, group: dist.ProcessGroup) -> Tensor:
    if rows.is_cpu:  # gloo's reduce-scatter is this, on a copy
        dist.all_reduce(rows, group=group)
        return rows[dist.get_rank(group)]
    fsdp.reduce_scatter(own := rows.new_empty(rows.shape[1]), rows.view(-1), group=group)
    return own


def _copied(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _free(*buffers: Tensor) -> None:
    """Free the buffers now, and not when the collective's own thread lets go of them."""
    for buffer in buffers:
        buffer.untyped_storage().resize_(0)


def _is_dtensor(tensor: Tensor) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")
