"""The ops that `torch.func`, forward mode or the compiler cannot take as they are, and their replacements.

Each takes its op's arguments, and returns `NotImplemented` wherever torch's own op will do. The rules on
nodes apply to what it leaves, as to any other graph.
"""

import functools
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Argument
from purepen._torch.compat import private, trees
from purepen._torch.forward import convolution, normalisation, rearranging, recurrent, spelled_out
from purepen._torch.rules.common import batched
from purepen._torch.rules.rewrites import determinants, norms
from purepen._torch.rules.rewrites.recurrent import KINDS
from purepen._torch.rules.rule import is_eager


def _only(is_needed: Callable[..., bool], table: Mapping[Function, Function]) -> dict[Function, Function]:
    def guarded(replacement: Function, *args: Argument, **kwargs: Argument) -> Argument:
        is_wanted = is_needed(args, kwargs) and kwargs.get("out") is None
        return replacement(*args, **kwargs) if is_wanted else NotImplemented

    return {op: functools.partial(guarded, fn) for op, fn in table.items() if op is not None}


def _any_batched(*arguments: Argument) -> bool:
    return private.in_transform() and batched(*trees.tensors(arguments))


# `vmap` refuses these, or runs them a sample at a time with a warning. The convolutions are for speed.
_UNDER_VMAP: dict[Function, Function] = {
    F.affine_grid: rearranging.affine_grid,
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], convolution.unstrided),
    F.interpolate: rearranging.interpolate,
    Tensor.unfold: rearranging.unfold,
    private.pad_sequence: rearranging.pad_sequence,
    torch.bilinear: spelled_out.bilinear,
    **dict.fromkeys([F.rrelu, torch.rrelu], spelled_out.rrelu),
    torch.rrelu_: functools.partial(spelled_out.rrelu, inplace=True),
    **dict.fromkeys([torch.renorm, Tensor.renorm], spelled_out.renorm),
    Tensor.renorm_: lambda x, *args, **kwargs: x.copy_(spelled_out.renorm(x.clone(), *args, **kwargs)),
    **{getattr(torch, f"{kind}_cell"): functools.partial(recurrent.cell, kind) for kind in KINDS},
}

# These, or the kernels of their gradients, have no forward mode, or one whose gradient is wrong.
_IN_FORWARD_MODE: dict[Function, Function] = {
    F.grid_sample: spelled_out.grid_sample,
    torch.det: determinants.in_forward_mode,
    torch.linalg.det: determinants.in_forward_mode,
    Tensor.det: determinants.in_forward_mode,
}

# These have no forward mode, and go wrong under `vmap` too.
_IN_EITHER: dict[Function, Function] = {
    private.pack_padded_sequence: rearranging.pack_padded_sequence,
    private.pad_packed_sequence: rearranging.pad_packed_sequence,
    private.weight_norm: norms.weight_norm,
    torch.cdist: spelled_out.cdist,
    torch.pdist: norms.pdist,
}

REPLACEMENTS: dict[Function, Function] = {
    **_only(_any_batched, _UNDER_VMAP),
    **_only(lambda *_: private.in_forward_mode(), _IN_FORWARD_MODE),
    **_only(lambda *_: not is_eager(), _IN_EITHER),
    **_only(lambda *_: not is_eager() or private.is_tracing(), spelled_out.EAGER_ONLY),
    **normalisation.REPLACEMENTS,
    F.hardsigmoid: spelled_out.hardsigmoid,
    F.mish: spelled_out.mish,
    **{getattr(torch, kind): functools.partial(recurrent.layers, kind) for kind in KINDS},
}

ENTERED: set[Function] = {
    *(F.batch_norm, F.instance_norm, F.embedding, F.embedding_bag),
    *(F.multi_margin_loss, F.multilabel_margin_loss, F.soft_margin_loss, F.ctc_loss),
}
"""The functions whose Python runs as it is, to check and order the arguments of an op that is replaced."""
