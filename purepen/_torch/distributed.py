"""DistributedDataParallel and FSDP2, whose hooks expect the real parameters in a real graph."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from purepen._core.arrays import Tree
from purepen._core.errors import UnsupportedCritic
from purepen._core.frameworks import is_instance
from purepen._torch import graph
from purepen._torch.compat import private

_FSDP = "torch.distributed.fsdp"


def silencers(module: nn.Module) -> dict[str, object]:
    """The attributes with which calling a wrapper starts no communication. Other modules need none."""
    if isinstance(module, DistributedDataParallel):
        return {
            private.DDP_BEFORE: lambda *args, **kwargs: (args, kwargs),
            private.DDP_AFTER: lambda out: out,
        }
    if not _is_sharded(module):
        return {}
    return {
        table: {key: hook for key, hook in getattr(module, table).items() if not _is_fsdp_hook(hook)}
        for table in private.FORWARD_HOOKS
    }


class Wrappers:
    """The DistributedDataParallel modules that a call ran, and the leaves that their outputs depend on."""

    def __init__(self) -> None:
        self.found: list[DistributedDataParallel] = []
        self.reached: set[int] = set()

    def add(self, modules: Sequence[nn.Module]) -> None:
        for module in modules:
            if isinstance(module, DistributedDataParallel) and module not in self.found:
                if module.static_graph or module.mixed_precision is not None:
                    raise _refused("DistributedDataParallel with static_graph or mixed_precision,")
                self.found.append(module)

    @property
    def finds_unused(self) -> bool:
        return any(wrapper.find_unused_parameters for wrapper in self.found)

    def note_output(self, output: Tree) -> None:
        if self.found and self.finds_unused:
            tensors = [leaf for leaf in private.pytree.tree_leaves(output) if isinstance(leaf, Tensor)]
            nodes = graph.nodes_behind(map(torch.func.debug_unwrap, tensors))
            self.reached.update(map(id, graph.leaves_among(nodes)))

    def idle(self, originals: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[bool]:
        """Which parameters DDP counts as unused. Their hooks must not fire, even with zeros."""
        if not self.finds_unused:
            return [False] * len(originals)
        theirs = {id(p) for ddp in self.found if ddp.find_unused_parameters for p in ddp.parameters()}
        used = {
            id(original) for original, leaf in zip(originals, leaves, strict=True) if id(leaf) in self.reached
        }
        return [id(original) in theirs and id(original) not in used for original in originals]

    def refuse_transform(self, *, sharded: bool) -> None:
        if self.found or sharded:
            raise _refused("a distributed wrapper inside a torch.func transform,")

    def announce(self, value: Tensor) -> Tensor:
        for wrapper in self.found:
            value = private.announce_to_ddp(wrapper, value)
        return value


def reshard(modules: Sequence[nn.Module]) -> bool:
    """Whether any module is under FSDP2. If so, its parameters are put in their sharded, trainable form."""
    if _FSDP not in sys.modules:
        return False
    first, second = sys.modules[_FSDP].FullyShardedDataParallel, sys.modules[_FSDP].FSDPModule
    sharded: list[Any] = [module for module in modules if isinstance(module, (first, second))]
    for module in sharded:
        if isinstance(module, first):
            raise _refused("FullyShardedDataParallel, the first FSDP,")
        for group in private.fsdp_groups(module):
            policies = [parameter.mp_policy for parameter in group.fsdp_params]
            casts = any(policy.param_dtype or policy.output_dtype for policy in policies)
            if casts or "CPU" in type(group.offload_policy).__name__:
                raise _refused("fully_shard with a mixed-precision or offload policy,")
            if private.fsdp_divide_factor(group) is not None:
                raise _refused("fully_shard with its own gradient divide factor,")
    for module in sharded:
        module.reshard()
    return bool(sharded)


def refuse_sharded(modules: Sequence[nn.Module]) -> None:
    if _FSDP in sys.modules and any(_is_sharded(module) for module in modules):
        raise UnsupportedCritic(
            "A fully_shard module must be passed as critic_fn or as params, so that its parameters can be "
            "gathered; this one is only closed over. Write penalty(lambda D, x: D(x), D, ...)."
        )


def gathered(parameters: Sequence[Tensor], *, sharded: bool) -> list[Tensor]:
    """Whole tensors whose gradients are averaged across ranks and sharded again by `backward()`."""
    if "torch.distributed.tensor" not in sys.modules:
        return list(parameters)
    from torch.distributed.tensor import DTensor, Partial

    whole = []
    for parameter in parameters:
        if isinstance(parameter, DTensor):
            *replicas, shard = parameter.placements
            if not sharded or not shard.is_shard() or not all(part.is_replicate() for part in replicas):
                raise _refused("a tensor-parallel layout,")
            mesh = parameter.device_mesh
            # Summed and divided here: asked for an average, some versions of gloo silently give the sum.
            parameter = parameter.full_tensor(grad_placements=[Partial("sum")] * mesh.ndim)
            if parameter.requires_grad:
                parameter.register_hook(functools.partial(torch.div, other=mesh.size()))
        whole.append(parameter)
    return whole


def _is_sharded(module: nn.Module) -> bool:
    return is_instance(module, _FSDP, "FSDPModule")


def _is_fsdp_hook(hook: object) -> bool:
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith(_FSDP)


def _refused(what: str) -> UnsupportedCritic:
    return UnsupportedCritic(
        f"critic_fn uses {what} which purepen cannot keep in step across ranks. Use plain "
        "DistributedDataParallel or fully_shard, with autocast for mixed precision."
    )
