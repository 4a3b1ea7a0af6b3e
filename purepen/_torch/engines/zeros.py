"""Keep the second backward pass out of the forward graph, where it would only carry zeros.

A piecewise-linear op's second derivative is zero. torch builds that zero and sends it back through every
earlier layer. The rules avoid that for large tensors; for small ones, these hooks cost less.
"""

from collections.abc import Sequence

from torch import Tensor

from purepen._torch import graph
from purepen._torch.compat.private import Node

# Each with the node that its backward makes, whose inputs are the cotangent and then the activation.
_PIECEWISE_LINEAR = {
    "ReluBackward0": "ThresholdBackwardBackward0",
    "LeakyReluBackward0": "LeakyReluBackwardBackward0",
    "LeakyReluBackward1": "LeakyReluBackwardBackward0",
    "AvgPool2DBackward0": "AvgPool2DBackwardBackward0",
    "AvgPool3DBackward0": "AvgPool3DBackwardBackward0",
}


def prune(gradients: Sequence[Tensor], forward: Sequence[Node]) -> None:
    wanted = {_PIECEWISE_LINEAR.get(kind.__name__) for kind in set(map(type, forward))} - {None}
    for node in graph.nodes_behind(gradients, besides=forward) if wanted else ():
        if type(node).__name__ in wanted:
            node.register_hook(_drop)


def _drop(results: tuple[Tensor | None, ...], given: object) -> tuple[Tensor | None, None]:
    return results[0], None
