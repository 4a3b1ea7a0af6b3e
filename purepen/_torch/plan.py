"""How a call runs its critic, and what it may learn too late and so start again for."""

import contextlib
import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import nn


class Route(NamedTuple):
    """How a call takes its derivatives.

    Attributes:
        order: How many times a pass will be differentiated. With 0 it is for the oracle, which has no rules.
        is_large: Whether the critic is so large that every rule for speed pays, and the merged pass.
        differences: Whether a kernel with no second derivative gets a central difference.
        compiles: Whether the passes are traced for the compiler, or rehearsed for that.
        fills_grad: Whether the gradient goes to `.grad`, where None and zeros differ.
        is_deferred: Whether the last derivative is taken after the call.
        is_open_ended: Whether the caller's own `torch.func` takes the last derivatives, however many.
        prunes: Whether a second derivative of zero may be dropped, as for ReLU.
    """

    order: int
    is_large: bool = False
    differences: bool = False
    compiles: bool = False
    fills_grad: bool = False
    is_deferred: bool = False
    is_open_ended: bool = False
    prunes: bool = True


class Plan(NamedTuple):
    """What a critic needs that costs time or memory, so that no call provides it unasked.

    Attributes:
        initialises: A lazy module must see data once before it has parameters.
        warms_up: The first of approx-r1's two passes differs from the next, as when it fills a cache.
        draws: The critic draws random numbers, so a key on the device must be read.
        inner_gradient: The critic takes a gradient by its input, so every pass needs a graph.
        replaces: The forward pass itself must change, as for a fused attention kernel's dropout.
        float16: The backward passes must be scaled, which `torch.func` and sharded parameters do not allow.
        stores: The critic keeps a tensor of its passes, which must not keep their activations.
        substitutes: The critic reaches a tensor that a dict of `params` replaces, and not through its module.
        swapped: The ids of such tensors that a pass has shown it to reach only through their modules.
        gathers_all: The critic uses a sharded parameter outside its FSDP2 unit.
    """

    initialises: bool = False
    draws: bool = False
    inner_gradient: bool = False
    replaces: bool = False
    float16: bool = False
    stores: bool = False
    substitutes: bool = False
    swapped: frozenset[int] = frozenset()
    gathers_all: bool = False
    warms_up: bool = False

    def after(self, restart: "Again") -> "Plan":
        (need,) = restart.args
        if getattr(self, need):
            raise AssertionError(f"purepen twice found that it needs {need}.") from restart
        return Plan._make(True if name == need else old for name, old in self._asdict().items())


class Again(BaseException):
    """Start the call again, with this field of its `Plan` set. A critic could catch an `Exception`."""


_plans: dict[int, dict[Hashable, Plan]] = {}
"""By the id of a critic's module or code, for as long as that lives."""


def remembered(critic_fn: object, roots: Sequence[nn.Module]) -> tuple[dict[Hashable, Plan], int]:
    """The table of a critic's plans, and its key there. A lambda made afresh at each step gets the same."""
    while isinstance(critic_fn, functools.partial):
        roots = [*roots, *(arg for arg in critic_fn.args if isinstance(arg, nn.Module))]
        critic_fn = critic_fn.func
    code = getattr(critic_fn, "__code__", None) or type(critic_fn)
    owner = roots[0] if roots else _closed_over(critic_fn)
    owner = code if owner is None else owner  # type: ignore[assignment]
    if id(owner) not in _plans:
        _plans[id(owner)] = {}
        weakref.finalize(owner, _plans.pop, id(owner), None).atexit = False
    return _plans[id(owner)], id(code)  # a parametrised module's class refers to the module


def _closed_over(function: object) -> nn.Module | None:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # for an empty cell
            if isinstance(cell.cell_contents, nn.Module):
                return cell.cell_contents
    return None
