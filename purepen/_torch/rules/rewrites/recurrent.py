"""cuDNN's recurrent layers, which have no second derivative.

oneDNN's LSTM and CUDA's fused cells need no rule: torch spells them out itself in a pass that records.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from purepen._core.errors import UnsupportedCritic
from purepen._torch.compat.private import Node
from purepen._torch.rules.rule import Gradients, Rule, rewritten

# In the order of the numbers by which cuDNN knows them.
KINDS = ("rnn_relu", "rnn_tanh", "lstm", "gru")


def stepwise(
    kind: str,
    x: Tensor,
    sizes: Sequence[int],
    state: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    has_biases: bool,
    layers: int,
    bidirectional: bool,
    batch_first: bool = False,
) -> tuple[Tensor, ...]:
    """The output and the parts of the final state, without dropout. `x` is packed if it has batch `sizes`.

    It takes torch's decomposition for packed rows, since that for a padded batch may call oneDNN's kernel.
    """
    decomposition = getattr(torch.ops.aten, kind).data.decompose
    rest = state if kind == "lstm" else state[0], weights, has_biases, layers, 0.0, False, bidirectional
    if sizes:
        return decomposition(x, sizes, *rest)
    x = x.transpose(0, 1) if batch_first else x
    rows, *final = decomposition(x.flatten(0, 1), [x.shape[1]] * x.shape[0], *rest)
    output = rows.unflatten(0, x.shape[:2])
    return output.transpose(0, 1) if batch_first else output, *final


def _fused(node: Node, given: Gradients, results: Gradients) -> Gradients:
    """The rule for a whole stack's node, whose results are for the input, each weight and the two states."""
    kind, layers, weights = KINDS[node._saved_mode], node._saved_num_layers, node._saved_weight
    if node._saved_train and node._saved_dropout and layers > 1:
        raise UnsupportedCritic(
            "cuDNN does not tell which entries it dropped between recurrent layers, so they have no second "
            "derivative. Call the module inside torch.backends.cudnn.flags(enabled=False), or stack single "
            "layers with nn.Dropout between them."
        )
    state = (node._saved_hx, node._saved_cx) if kind == "lstm" else (node._saved_hx,)
    has_biases = node._saved_weight_stride0 > 3  # a layer has two matrices, and perhaps a projection
    settings = has_biases, layers, node._saved_bidirectional, node._saved_batch_first

    def outputs(x: Tensor, *rest: Tensor) -> Gradients:
        return stepwise(
            kind, x, node._saved_batch_sizes, rest[len(weights) :], rest[: len(weights)], *settings
        )

    return rewritten(outputs, [node._saved_input, *weights, *state], given[: 1 + len(state)], results)


RULES = dict.fromkeys(["CudnnRnnBackward0", "MiopenRnnBackward0"], Rule(_fused, "missing"))
