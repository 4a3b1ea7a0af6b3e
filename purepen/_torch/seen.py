"""What a call has seen its critic do."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Arguments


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
        written: The parameters, buffers and attributes that a pass overwrote.
        thawed: The frozen parameters that a pass unfroze.
        stash: An attribute in which the passes left a differentiable number that nothing used.
        stored: The places in which they left any differentiable tensor.
        leaked: An extra pass left a number where that cannot be undone, such as in a global.
        others: The critic used a trainable tensor whose gradient was not asked for.
        flat: The numbers of the nodes that `zeros.py` is to know of.
        only_twice: An op ran in a form that has no third derivative.
        float16: An op returned float16.
        redraws: A tape is to draw its random numbers again.
        hook: The critic may have put a hook on its graph.
        custom: The critic called an autograd Function or a custom op.
        obstacle: What kept the loss from sharing the penalty's backward pass, where that was tried.
        custom_calls: If not None, it gets each call of a custom Function, with copies of its arguments.
        hooks: Likewise each hook on a tensor, with that tensor.
    """

    batch_norm: bool = False
    statistics: bool = False
    changed: bool = False
    written: set[Tensor] = dataclasses.field(default_factory=set)
    thawed: set[Tensor] = dataclasses.field(default_factory=set)
    stash: str | None = None
    stored: set[Hashable] = dataclasses.field(default_factory=set)
    leaked: bool = False
    others: bool = False
    flat: set[int] = dataclasses.field(default_factory=set)
    only_twice: bool = False
    float16: bool = False
    redraws: bool = False
    hook: bool = False
    custom: bool = False
    obstacle: Obstacle | None = None
    custom_calls: list[tuple[type[torch.autograd.Function], Arguments]] | None = None
    hooks: list[tuple[Function, Tensor]] | None = None
