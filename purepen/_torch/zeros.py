"""Which tensors autograd would give a gradient of zeros, and which None. An optimiser tells them apart.

The backward of a ReLU or a pooling refers to the op's input. So a penalty's own backward pass goes there, if
only with zeros, and on to every parameter behind it. The fast rules save that pass, and leave a mark instead.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from purepen._torch import graph
from purepen._torch.compat.private import Node

References = Callable[[Node, set[Node]], Iterable[Node]]
"""From a node and those that depend on the data, the parents that the node's backward refers to."""

_MARK = "purepen.zeros"
_LINEAR = re.compile(
    r"(Add|Sub|Rsub|Neg|Sum|Mean|View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Expand|T|Transpose|Permute|Cat"
    r"|Stack|Split|SplitWithSizes|Unbind|Slice|Select|Index|IndexSelect|Gather|Clone|Alias|ToCopy|Flip|Roll"
    r"|Repeat|ConstantPadNd|NativeDropout|Where|MaskedFill|Upsample\w+|Pixel(Uns|S)huffle)Backward\d"
)
_PRODUCT = re.compile(r"(Mul|Mm|Bmm|Mv|Dot|Addmm|Addmv|Baddbmm|Convolution)Backward\d")
_BIASES = {
    **dict.fromkeys(("Addmm", "Addmv", "Baddbmm"), 0),
    **dict.fromkeys(("Convolution", "NativeLayerNorm", "NativeGroupNorm", "NativeBatchNorm"), 2),
}


def mark(result: Tensor, parents: Sequence[Node]) -> None:
    """Say that torch's own backward of `result` would have referred to these."""
    node: Node = result.grad_fn
    if node is not None:
        node.metadata[_MARK] = parents


def marked(node: Node, live: set[Node]) -> Iterable[Node]:
    return node.metadata.get(_MARK, ())


def by_formula(node: Node, live: set[Node]) -> Iterable[Node]:
    """For torch's own nodes, where autograd does not take the second derivative. In doubt, all of them."""
    name = node.name()
    if _LINEAR.fullmatch(name):
        return ()
    bias = _BIASES.get(name.partition("Backward")[0])
    parents = [parent for number, (parent, _) in enumerate(node.next_functions) if number != bias]
    if _PRODUCT.fullmatch(name):
        return [p for n, p in enumerate(parents) if not live.isdisjoint(parents[:n] + parents[n + 1 :])]
    return parents


def behind_gradient(
    scores: Iterable[Tensor], x: Iterable[Tensor], references: References, besides: Iterable[Node] = ()
) -> set[Node]:
    """The nodes that a backward pass from the scores' gradient by `x` reaches, by those `references`."""
    starts, besides = edges(x), list(besides)
    children = graph.children(graph.nodes_behind(scores, besides))
    live = graph.after(starts, children)
    moving = live | set(starts)
    referred = {parent for node in live for parent in references(node, moving)} - {None}
    return referred | {
        parent for node in graph.behind(referred, besides) for parent, _ in node.next_functions
    } - {None}


def edges(tensors: Iterable[Tensor]) -> list[Node]:
    return [get_gradient_edge(tensor).node for tensor in tensors if tensor.requires_grad]


def note_gradients(tensors: Mapping[int, Tensor], reached: set[int]) -> None:
    """Add the key of each tensor that gets a gradient to `reached`. `torch.func` gives the others zeros."""

    def note(key: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            reached.add(key)

    for key, tensor in tensors.items():
        tensor.register_hook(functools.partial(note, key))
