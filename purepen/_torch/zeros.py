"""Which tensors autograd would give a gradient of zeros, and which None. An optimiser tells them apart.

The backward of a ReLU or a pooling refers to the op's input. So a penalty's own backward pass goes there, if
only with zeros, and on to every parameter behind it. The fast rules save that pass, and leave a mark instead.
"""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor

from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.graph import Part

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


def mark(flat: set[int], result: Tensor, parents: Sequence[Node] | None = None) -> None:
    """Note in `flat` that torch's own backward of `result` would have referred to its inputs, or to these."""
    node: Node = private.plain(result).grad_fn
    if node is not None:
        flat.add(private.node_number(node))
        if parents is not None:
            node.metadata[_MARK] = parents


def behind_marks(part: Part, inputs: Iterable[Node], flat: set[int]) -> set[Node]:
    """The nodes to which torch's own ops would have sent zeros, from the gradient by `inputs`."""
    live = part.after(inputs)
    marked = [node for number in flat.intersection(part.nodes) if (node := part.nodes[number]) in live]
    return part.behind(parent for node in marked for parent in node.metadata.get(_MARK) or part.parents[node])


def behind_gradient(part: Part, inputs: Iterable[Node]) -> set[Node]:
    """The nodes that a backward pass from the gradient by `inputs` would reach, were autograd to take it."""
    live = part.after(inputs)
    return part.behind(p for node in live.intersection(part.parents) for p in _referred_to(node, live) if p)


def _referred_to(node: Node, live: set[Node]) -> Iterable[Node]:
    """The parents that its backward refers to. In doubt, all of them."""
    name = node.name()
    if _LINEAR.fullmatch(name):
        return ()
    bias = _BIASES.get(name.partition("Backward")[0])
    parents = [parent for number, (parent, _) in enumerate(node.next_functions) if number != bias]
    if _PRODUCT.fullmatch(name):
        return [p for n, p in enumerate(parents) if not live.isdisjoint(parents[:n] + parents[n + 1 :])]
    return parents


def note_gradients(tensors: Mapping[int, Tensor], reached: set[int]) -> None:
    """Add the key of each tensor that gets a gradient to `reached`. `torch.func` gives the others zeros."""

    def note(key: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            reached.add(key)

    for key, tensor in tensors.items():
        tensor.register_hook(functools.partial(note, key))
