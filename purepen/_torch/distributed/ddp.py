"""DistributedDataParallel, whose hooks expect one forward pass for each backward pass."""

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from purepen._core.arrays import Tree
from purepen._core.errors import UnsupportedCritic
from purepen._torch import graph
from purepen._torch.compat import fsdp, private, trees


def silencers(wrapper: DistributedDataParallel) -> dict[str, object]:
    """The attributes with which calling the wrapper moves its inputs, but starts no communication."""
    device = torch.device(wrapper.device_type, wrapper.device_ids[0]) if wrapper.device_ids else None
    return {
        private.DDP_BEFORE: lambda *args, **kwargs: fsdp.moved(args, kwargs, device),
        private.DDP_AFTER: lambda out: out,
    }


class Wrappers:
    """The DistributedDataParallel modules that a call ran, and the leaves that their outputs depend on."""

    def __init__(self) -> None:
        self.found: list[DistributedDataParallel] = []
        self.reached: set[Tensor] = set()

    def add(self, wrapper: DistributedDataParallel, *, broadcasts: bool) -> None:
        """A call that advances the buffers first `broadcasts` them, once, as a forward pass would."""
        if wrapper.static_graph or wrapper.mixed_precision is not None:
            raise refused("DistributedDataParallel with static_graph or mixed_precision,")
        if private.is_joining(wrapper) and private.broadcasts_buffers(wrapper):
            raise UnsupportedCritic(
                "Under DistributedDataParallel's join(), a rank that has run out of data waits for a "
                "broadcast of the buffers at each forward pass, and a purepen call does not make those. "
                "Pass broadcast_buffers=False to the wrapper, or give each rank as many batches."
            )
        self.found.append(wrapper)
        if broadcasts and not private.in_transform():
            private.broadcast_buffers(wrapper)

    @property
    def finds_unused(self) -> bool:
        return any(wrapper.find_unused_parameters for wrapper in self.found)

    def note_output(self, output: Tree) -> None:
        if self.finds_unused:
            nodes = graph.nodes_behind(map(torch.func.debug_unwrap, trees.tensors(output)))
            self.reached.update(graph.leaves_among(nodes))

    def parameters(self) -> list[Tensor]:
        return [
            parameter
            for wrapper in self.found
            for parameter in wrapper.parameters()
            if parameter.requires_grad
        ]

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


def refuse_sharded_activations(function: str) -> None:
    """Raise if this Function or node, in a pass that is differentiated twice, makes a DTensor."""
    if function.removesuffix("Backward") == fsdp.TO_DTENSOR:
        raise UnsupportedCritic(
            "The critic makes DTensors of its activations, as under context_parallel, and neither a sample's "
            "norm nor a second derivative is taken across ranks. Give each rank whole samples for this call, "
            "outside that context: attention needs only linear memory here, and checkpoints work."
        )


def refused(what: str) -> UnsupportedCritic:
    return UnsupportedCritic(
        f"critic_fn uses {what} which purepen cannot keep in step across ranks. Use plain "
        "DistributedDataParallel or fully_shard."
    )
