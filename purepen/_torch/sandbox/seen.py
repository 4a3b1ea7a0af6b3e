"""What a call has seen its critic do."""

import dataclasses
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from purepen._core.options import Function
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
        stash: An attribute in which the passes left a differentiable number that nothing used.
        stored: The attributes, and the ids of the lists and dicts, in which they left any such tensor.
        leaked: An extra pass left a number where that cannot be undone, such as in a global.
        pruned: A rule left a mark for `zeros.py`.
        only_twice: An op ran in a form that has no third derivative.
        float16: An op returned float16.
        kink: An op with a kink, in a pass whose second derivative is a difference.
        hook: The critic may have put a hook on its graph.
        hidden: Some of the graph may have been made out of the mode's sight, and has to be inspected.
        obstacle: What kept the loss from sharing the penalty's backward pass, where that was tried.
        activations: The differentiable tensors that ops returned, by id.
        custom_calls: If not None, it gets each call of a custom Function, with copies of its arguments.
        hooks: Likewise each hook on a tensor, with that tensor.
    """

    batch_norm: bool = False
    statistics: bool = False
    changed: bool = False
    stash: str | None = None
    stored: set[Hashable] = dataclasses.field(default_factory=set)
    leaked: bool = False
    pruned: bool = False
    only_twice: bool = False
    float16: bool = False
    kink: str | None = None
    hook: bool = False
    hidden: bool = False
    obstacle: Obstacle | None = None
    activations: dict[int, weakref.ref[Tensor]] = dataclasses.field(default_factory=dict)
    custom_calls: list[tuple[type[torch.autograd.Function], Sequence[Argument]]] | None = None
    hooks: list[tuple[Function, Tensor]] | None = None

    def findings(self) -> dict[str, bool | str | None]:
        """What a call that runs compiled code, and not the critic, must be told."""
        return {
            name: getattr(self, name) for name in ("batch_norm", "statistics", "changed", "stash", "kink")
        }

    def made(self, tensor: Tensor) -> bool:
        reference = self.activations.get(id(tensor))
        return reference is not None and reference() is tensor
