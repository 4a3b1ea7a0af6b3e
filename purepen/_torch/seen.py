"""What a call has seen its critic do."""

import dataclasses
import weakref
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
        statistics: Under `vmap`, a norm left its running statistics as they were.
        changed: A pass changed a module's state.
        written: The tensors, besides its modules' state, that a probe saw the critic overwrite.
        inputs: The leaves of ours at which a spent graph began. Only a stored tensor keeps one alive.
        leaked: An extra pass left a number where that cannot be undone, such as in a global.
        swapped: The ids of the tensors that a dict of `params` replaced, and that no op was given.
        others: The critic used a trainable tensor whose gradient was not asked for.
        functions: The names of the custom Functions whose `apply` a pass has heard of.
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
    written: dict[Hashable, Tensor] = dataclasses.field(default_factory=dict)
    inputs: list[weakref.ref[Tensor]] = dataclasses.field(default_factory=list)
    leaked: bool = False
    swapped: frozenset[int] = frozenset()
    others: bool = False
    functions: set[str] = dataclasses.field(default_factory=set)
    float16: bool = False
    redraws: bool = False
    hook: bool = False
    custom: bool = False
    obstacle: Obstacle | None = None
    custom_calls: list[tuple[type[torch.autograd.Function], Arguments]] | None = None
    hooks: list[tuple[Function, Tensor]] | None = None
