"""Where in the forward graph a penalty's own backward pass goes, as the names of the nodes tell."""

import functools
import re
from collections.abc import Iterable

from purepen._torch.compat.private import Node
from purepen._torch.graph import Subgraph
from purepen._torch.rules import piecewise

_LINEAR = re.compile(
    r"(Add|Sub|Rsub|Neg|Sum|Mean|View|UnsafeView|ReshapeAlias|Squeeze|Unsqueeze|Expand|T|Transpose|Permute|Cat"
    r"|Stack|Split|SplitWithSizes|Unbind|Slice|Select|Index|IndexSelect|Gather|Clone|Alias|ToCopy|Flip|Roll"
    r"|Repeat|ConstantPadNd|NativeDropout|Where|MaskedFill|Upsample\w+|Pixel(Uns|S)huffle"
    r"|Clamp(Min|Max)?|Amax|Amin|Max|Min|Maximum|Minimum)Backward\d"
)
_PRODUCT = re.compile(r"(Mul|Mm|Bmm|Mv|Dot|Addmm|Addmv|Baddbmm|Convolution)Backward\d")
_BIASES = {
    **dict.fromkeys(("Addmm", "Addmv", "Baddbmm"), 0),
    **dict.fromkeys(("Convolution", "NativeLayerNorm", "NativeGroupNorm", "NativeBatchNorm"), 2),
}


def behind_gradient(part: Subgraph, inputs: Iterable[Node]) -> set[Node]:
    """The nodes that a backward pass from the gradient by `inputs` would reach, were autograd to take it."""
    live = part.after(inputs)
    return part.behind(p for node in live.intersection(part.nodes) for p in referred_to(node, live) if p)


def referred_to(node: Node, live: set[Node]) -> Iterable[Node]:
    """The parents that its backward refers to. In doubt, all of them."""
    name = node.name()
    if _LINEAR.fullmatch(name):
        return ()
    bias = _BIASES.get(name.partition("Backward")[0])
    parents = [parent for number, (parent, _) in enumerate(node.next_functions) if number != bias]
    if _PRODUCT.fullmatch(name):
        return [p for n, p in enumerate(parents) if not live.isdisjoint(parents[:n] + parents[n + 1 :])]
    return parents


def stays_out(part: Subgraph, inputs: Iterable[Node]) -> bool:
    """Whether, under the rules, a backward pass from the gradient by `inputs` meets no node on their path."""
    live = part.after(inputs)
    for node in filter(live.__contains__, part.nodes):
        if not _is_flat(type(node).__name__) and not live.isdisjoint(referred_to(node, live)):
            return False
    return True


@functools.cache
def _is_flat(name: str) -> bool:
    """The rules for `abs` and `prelu` may decline."""
    return bool(_LINEAR.fullmatch(name)) or (
        name in piecewise.RULES and not name.startswith(("Abs", "Prelu"))
    )
