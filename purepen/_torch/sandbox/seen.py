"""What a call has seen its critic do."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from purepen._torch.arrays import Argument


class Obstacle(NamedTuple):
    """Why two backward passes did not merge. In anomaly mode, `stack` tells where the `node` was made."""

    reason: str
    node: str | None = None
    stack: Sequence[str] = ()


@dataclasses.dataclass(slots=True)
class Seen:
    """Over all of the call's passes.

    Attributes:
        batch_norm: A batch norm ran in training mode.
        statistics: A norm had running statistics to update.
        changed: A pass left state behind.
        stash: An attribute in which a pass left a differentiable number that its output does not use.
        float16: An op returned float16.
        kink: An op with a kink, in a pass whose second derivative is a difference.
        hook: The critic may have put a hook on its graph.
        hidden: Some of the graph may have been made out of the mode's sight, and has to be inspected.
        obstacle: What kept the loss from sharing the penalty's backward pass, where that was tried.
        activations: The differentiable tensors that ops returned, by id.
        custom_calls: If not None, it gets the arguments of each custom Function's last call.
    """

    batch_norm: bool = False
    statistics: bool = False
    changed: bool = False
    stash: str | None = None
    float16: bool = False
    kink: str | None = None
    hook: bool = False
    hidden: bool = False
    obstacle: Obstacle | None = None
    activations: dict[int, weakref.ref[Tensor]] = dataclasses.field(default_factory=dict)
    custom_calls: dict[type[torch.autograd.Function], Sequence[Argument]] | None = None

    def findings(self) -> dict[str, bool | str | None]:
        """What a call that runs compiled code, and not the critic, must be told."""
        return {
            name: getattr(self, name) for name in ("batch_norm", "statistics", "changed", "stash", "kink")
        }

    def made(self, tensor: Tensor) -> bool:
        reference = self.activations.get(id(tensor))
        return reference is not None and reference() is tensor
