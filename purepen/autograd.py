"""`torch.autograd.grad` with purepen's second derivatives, for code that keeps its own loop."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from purepen._core.untraced import untraced

if TYPE_CHECKING:
    from torch import Tensor
    from torch.autograd.graph import GradientEdge

__all__ = ["grad"]


@untraced
def grad(
    outputs: "Tensor | GradientEdge | Sequence[Tensor | GradientEdge]",
    inputs: "Tensor | GradientEdge | Sequence[Tensor | GradientEdge]",
    grad_outputs: "Tensor | Sequence[Tensor | None] | None" = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    **options: object,
) -> "tuple[Tensor, ...]":
    """`torch.autograd.grad`, with the same arguments, results and `None`s.

    With `create_graph=True`, the results are faster to differentiate again, and right where torch's own
    second derivative is missing, NaN or wrong. They are ordinary tensors, and the graph is the caller's.
    Any other `options` go to torch, for the keywords that its later versions add.

    Raises:
        UnsupportedCritic: If the forward pass ran an op whose second derivative can no longer be had, such
            as a fused attention kernel with dropout. The message names the way out.

    >>> import purepen, torch
    >>> x = torch.tensor(2.0, requires_grad=True)
    >>> (slope,) = purepen.autograd.grad(x**3, x, create_graph=True)
    >>> slope.item(), purepen.autograd.grad(slope, x)[0].item()
    (12.0, 12.0)
    """
    from purepen._torch.backward import gradient

    return gradient.grad(
        outputs,
        inputs,
        grad_outputs,
        create_graph=create_graph,
        is_grads_batched=is_grads_batched,
        retain_graph=retain_graph,
        only_inputs=only_inputs,
        allow_unused=allow_unused,
        materialize_grads=materialize_grads,
        **options,
    )
