"""DistributedDataParallel, whose hooks expect one forward pass for each backward pass."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from purepen._core.arrays import Tree
from purepen._core.errors import UnsupportedCritic
from purepen._torch import attach, graph
from purepen._torch.attach import Pullback
from purepen._torch.compat import private

SILENCERS: dict[str, object] = {
    private.DDP_BEFORE: lambda *args, **kwargs: (args, kwargs),
    private.DDP_AFTER: lambda out: out,
}
"""The attributes with which calling the wrapper starts no communication."""


class Wrappers:
    """The DistributedDataParallel modules that a call ran, and the leaves that their outputs depend on."""

    def __init__(self) -> None:
        self.found: list[DistributedDataParallel] = []
        self.reached: set[Tensor] = set()

    def add(self, modules: Sequence[nn.Module]) -> None:
        for module in modules:
            if isinstance(module, DistributedDataParallel) and module not in self.found:
                if module.static_graph or module.mixed_precision is not None:
                    raise refused("DistributedDataParallel with static_graph or mixed_precision,")
                if private.is_joining(module) and private.broadcasts_buffers(module):
                    raise UnsupportedCritic(
                        "Under DistributedDataParallel's join(), a rank that has run out of data waits for "
                        "a broadcast of the buffers at each forward pass, and a purepen call makes none. "
                        "Pass broadcast_buffers=False to the wrapper, or give each rank as many batches."
                    )
                self.found.append(module)

    @property
    def finds_unused(self) -> bool:
        return any(wrapper.find_unused_parameters for wrapper in self.found)

    def note_output(self, output: Tree) -> None:
        if self.finds_unused:
            tensors = [leaf for leaf in private.pytree.tree_leaves(output) if isinstance(leaf, Tensor)]
            nodes = graph.nodes_behind(map(torch.func.debug_unwrap, tensors))
            self.reached.update(graph.leaves_among(nodes))

    def parameters(self) -> list[Tensor]:
        return [
            parameter
            for wrapper in self.found
            for parameter in wrapper.parameters()
            if parameter.requires_grad
        ]

    def sharing_state(self, pullback: Pullback) -> Pullback:
        """With the broadcast of the buffers that would have begun the wrappers' next forward pass."""
        for wrapper in self.found:
            if wrapper.require_backward_grad_sync and private.broadcasts_buffers(wrapper):
                broadcast = functools.partial(private.broadcast_buffers, wrapper)
                pullback = attach.after(functools.partial(private.after_backward, broadcast), pullback)
        return pullback

    def idle(self) -> set[Tensor]:
        """The parameters that DDP counts as unused. Their hooks must not fire, even with zeros."""
        searching = [wrapper for wrapper in self.found if wrapper.find_unused_parameters]
        return {p for wrapper in searching for p in wrapper.parameters() if p not in self.reached}

    def refuse_transform(self, *, sharded: bool) -> None:
        if self.found or sharded:
            raise refused("a distributed wrapper inside a torch.func transform,")

    def announce(self, value: Tensor) -> Tensor:
        for wrapper in self.found:
            value = private.announce_to_ddp(wrapper, value)
        return value


def refused(what: str) -> UnsupportedCritic:
    return UnsupportedCritic(
        f"critic_fn uses {what} which purepen cannot keep in step across ranks. Use plain "
        "DistributedDataParallel or fully_shard."
    )
