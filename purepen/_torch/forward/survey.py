"""What the graph of a forward pass shows of the critic."""

import torch

from purepen._core.attention import is_long
from purepen._core.batch_norm import NAME
from purepen._torch.attempt import Attempt
from purepen._torch.compat import patches, private
from purepen._torch.compat.private import NODE_TYPES, Node
from purepen._torch.functions import checks
from purepen._torch.graph import Subgraph
from purepen._torch.rules.attention import nodes as attention
from purepen._torch.rules.normalisation import batch, layouts
from purepen._torch.traits import Restart


def _types(*names: str) -> set[type]:
    return {NODE_TYPES[name] for name in names if name in NODE_TYPES}


_FUSED = _types(*attention.KERNELS)
_SUMS = _types("SumBackward1", "MeanBackward1", "VarMeanBackward0", "StdMeanBackward0")
_VARIANCES = _types("VarBackward0")
_CASTS = _types("ToCopyBackward0", "CopyBackwards")
_IN_MATH_KERNEL, _IN_MULTI_HEAD = _types("SafeSoftmaxBackward0"), _types("SoftmaxBackward0")
_MASKED_LOGITS, _NO_DERIVATIVE = _types("BaddbmmBackward0"), _types("Error")
_VIEW_WRITES = _types("CopySlices")
_TELLING = _VIEW_WRITES | _FUSED | _CASTS | _IN_MATH_KERNEL | _IN_MULTI_HEAD | _NO_DERIVATIVE


def survey(attempt: Attempt, part: Subgraph, order: int) -> list[Node]:
    """Note what the pass did in `attempt.seen`, and return the nodes of its custom Functions.

    The pass is to be differentiated `order` times. If it left a graph that cannot be, the call starts again.
    """
    nodes, seen = part.nodes, attempt.seen
    kinds, custom = set(map(type, nodes)), checks.custom_nodes(nodes)
    layers = () if kinds.isdisjoint(_VARIANCES) else private.keras_layers(attempt.modules.all.values())
    names = [*attempt.modules.class_names, *(type(layer).__name__ for layer in layers)]
    if any(map(NAME.search, names)) or not kinds.isdisjoint(batch.TYPES):
        seen.batch_norm = seen.batch_norm or _normalises_the_batch(attempt, part)
        layouts.mend(nodes)
    if not custom and kinds.isdisjoint(_TELLING):
        return custom
    seen.custom |= bool(custom)
    if not seen.float16 and (custom or not kinds.isdisjoint(_CASTS)):
        seen.float16 = torch.float16 in private.output_dtypes([*nodes, *part.ends])
    if seen.float16 and attempt.parameters.left_sharded:
        raise Restart("float16")  # each rank would scale in its own way
    if not attempt.replaces() and _needs_other_ops(attempt, part, kinds, custom, order):
        raise Restart("replaces")
    return custom


def _normalises_the_batch(attempt: Attempt, part: Subgraph) -> bool:
    """Instance norm is the batch norm of a lone sample. Other libraries write theirs in sums."""
    native = [node for node in part.nodes if type(node) in batch.TYPES]
    if native:
        return any(batch.is_training(node) and private.output_shapes(node)[0][0] > 1 for node in native)
    return any(0 in private.saved(node, "dim") for node in part.nodes if type(node) in _SUMS)


def _needs_other_ops(
    attempt: Attempt, part: Subgraph, kinds: set[type], custom: list[Node], order: int
) -> bool:
    has_weights = not kinds.isdisjoint(_IN_MULTI_HEAD) and "MultiheadAttention" in attempt.modules.class_names
    matrices = _IN_MATH_KERNEL | _IN_MULTI_HEAD if has_weights else _IN_MATH_KERNEL
    for node in part.nodes:
        if type(node) in _FUSED and order > 1 and attention.drops_out(node):
            return True
        if type(node) in matrices and is_long(*(1, 1, *private.output_shapes(node)[0])[-2:]):
            return True
    if _VIEW_WRITES & kinds and order > 1 and attempt.modules.class_names & {"Hardsigmoid", "Mish"}:
        return True  # no rule can reach an op that ran in place on a view
    if has_weights and not kinds.isdisjoint(_MASKED_LOGITS):  # a row that sees no key would be NaN
        return True
    # A Function that no wrapper saw may need its forward pass examined. A loop operator has no derivative.
    names = {node.name().removesuffix("Backward") for node in custom if type(node).__name__ != "CppFunction"}
    is_unseen = patches.APPLY_IS_NATIVE and order > 1 and not attempt.seen.functions.issuperset(names)
    return is_unseen or not kinds.isdisjoint(_NO_DERIVATIVE)
