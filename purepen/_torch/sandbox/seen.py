"""What a call has seen its critic do."""

import dataclasses
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._torch.arrays import Argument


@dataclasses.dataclass(slots=True)
class Seen:
    """Over all of the call's passes.

    Attributes:
        batch_norm: A batch norm ran in training mode.
        statistics: A norm had running statistics to update.
        float16: An op returned float16.
        kink: An op with a kink, in a pass whose second derivative is a difference.
        hook: The critic may have put a hook on its graph.
        hidden: Some of the graph may have been made out of the mode's sight, and has to be inspected.
        activations: The differentiable tensors that ops returned, by id.
        custom_calls: If not None, it gets the arguments of each custom Function's last call.
    """

    batch_norm: bool = False
    statistics: bool = False
    float16: bool = False
    kink: str | None = None
    hook: bool = False
    hidden: bool = False
    activations: dict[int, weakref.ref[Tensor]] = dataclasses.field(default_factory=dict)
    custom_calls: dict[type[torch.autograd.Function], Sequence[Argument]] | None = None

    def made(self, tensor: Tensor) -> bool:
        reference = self.activations.get(id(tensor))
        return reference is not None and reference() is tensor
