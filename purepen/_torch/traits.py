"""What a call observes of its critic, and what it remembers for that critic's later calls."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from purepen._core.options import Function
from purepen._torch.arrays import Arguments


class Obstacle(NamedTuple):
    """Why two backward passes did not merge. In anomaly mode, `stack` tells where the `node` was made."""

    reason: str
    node: str | None = None
    stack: Sequence[str] = ()


@dataclasses.dataclass(slots=True)
class Observations:
    """What a call has observed of its critic, over all of its passes.

    Attributes:
        batch_norm: A batch norm ran in training mode.
        statistics: Under `vmap`, a norm left its running statistics as they were.
        changed: A pass changed a module's state.
        written: The tensors, besides its modules' state, that a probe saw the critic overwrite.
        inputs: The leaves of ours at which a spent graph began. Only a stored tensor keeps one alive.
        leaked: An extra pass left a number where that cannot be undone, such as in a global.
        strays: The tensors that it left there, by their ids. They are not of the batch.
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
    strays: dict[int, Tensor] = dataclasses.field(default_factory=dict)
    others: bool = False
    functions: set[str] = dataclasses.field(default_factory=set)
    float16: bool = False
    redraws: bool = False
    hook: bool = False
    custom: bool = False
    obstacle: Obstacle | None = None
    custom_calls: list[tuple[type[torch.autograd.Function], Arguments]] | None = None
    hooks: list[tuple[Function, Tensor]] | None = None


class CriticTraits(NamedTuple):
    """What calls have learnt of a critic. Each trait costs time or memory, so none is assumed.

    Attributes:
        initialises: A lazy module must see data once before it has parameters.
        warms_up: The first of approx-r1's two passes differs from the next, as when it fills a cache.
        draws: The critic draws random numbers, so a key on the device must be read.
        inner_gradient: The critic or a loss takes a gradient, so every pass needs its whole graph.
        replaces: The forward pass itself must change, as for a fused attention kernel's dropout.
        float16: The backward passes must be scaled, which `torch.func` and sharded parameters do not allow.
        stores: The critic keeps a tensor of its passes, which must not keep their activations.
        keeps_blocks: The critic does something to a checkpoint's result that a replay would miss.
        gathers_all: The critic uses a sharded parameter outside its FSDP2 unit.
    """

    initialises: bool = False
    draws: bool = False
    inner_gradient: bool = False
    replaces: bool = False
    float16: bool = False
    stores: bool = False
    keeps_blocks: bool = False
    gathers_all: bool = False
    warms_up: bool = False

    def after(self, restart: "Restart") -> "CriticTraits":
        (need,) = restart.args
        if getattr(self, need):
            raise AssertionError(f"purepen twice found that it needs {need}.") from restart
        return CriticTraits._make(True if name == need else old for name, old in self._asdict().items())


class Restart(BaseException):
    """Start the call again, with this one of its critic's traits. A critic could catch an `Exception`."""


_remembered: dict[int, dict[Hashable, CriticTraits]] = {}
"""The traits by the id of a critic's module or code, for as long as that lives."""


def remembered(critic_fn: object, roots: Sequence[nn.Module]) -> tuple[dict[Hashable, CriticTraits], int]:
    """The table of a critic's traits, and its key there. A lambda made afresh at each step gets the same."""
    while isinstance(critic_fn, functools.partial):
        roots = [*roots, *(arg for arg in critic_fn.args if isinstance(arg, nn.Module))]
        critic_fn = critic_fn.func
    code = getattr(critic_fn, "__code__", None) or type(critic_fn)
    owner = roots[0] if roots else _closed_over(critic_fn)
    owner = code if owner is None else owner  # type: ignore[assignment]
    if id(owner) not in _remembered:
        _remembered[id(owner)] = {}
        weakref.finalize(owner, _remembered.pop, id(owner), None).atexit = False
    return _remembered[id(owner)], id(code)  # a parametrised module's class refers to the module


def _closed_over(function: object) -> nn.Module | None:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # for an empty cell
            if isinstance(cell.cell_contents, nn.Module):
                return cell.cell_contents
    return None
