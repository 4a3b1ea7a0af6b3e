"""How a call takes its derivatives."""

from typing import NamedTuple


class Route(NamedTuple):
    """The settings of the backward passes that follow a forward pass.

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
