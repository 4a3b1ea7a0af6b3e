"""Running statistics, which a norm's kernel overwrites though its name does not say so."""

import torch
from torch import Tensor

from purepen._core.options import Function
from purepen._torch.arrays import Arguments, Keywords
from purepen._torch.rules.common import batched
from purepen._torch.rules.normalisation import layouts
from purepen._torch.traits import Observations

_BATCH_NORMS: list[Function] = [torch.batch_norm, torch.native_batch_norm, torch.ops.aten.batch_norm.default]
NORMS = {*_BATCH_NORMS, torch.instance_norm}
_NAMES = "input weight bias running_mean running_var training use_input_stats momentum eps cudnn_enabled"


def updated(args: Arguments) -> list[Tensor]:
    """The running statistics that one of `NORMS` overwrites, among its `prepared` arguments."""
    return [statistic for statistic in args[3:5] if statistic is not None and args[5]]


def prepared(seen: Observations, norm: Function, args: Arguments, kwargs: Keywords) -> Arguments:
    """A norm's arguments, in order. Under `vmap` it gets no statistics, which each sample would update."""
    in_order = [*args, *(kwargs[name] for name in _NAMES.split() if name in kwargs)]
    x, weight, bias, mean, variance, training, *rest = in_order
    seen.batch_norm |= training and norm in _BATCH_NORMS and (x.requires_grad or batched(x))
    if mean is not None and not training:
        mean, variance = mean.detach(), variance.detach()
    elif mean is not None and batched(x) and not batched(mean):
        mean, variance, seen.statistics = None, None, True
    if x.is_cpu and layouts.may_be_misread(x.shape) and (batched(x) or layouts.is_channels_last(x)):
        x = x.contiguous() if batched(x) else layouts.with_usual_strides(x)
    return x, weight, bias, mean, variance, training, *rest


def with_contiguous_cotangent(y: Tensor) -> Tensor:
    """`y`, by two views whose backward copies a cotangent of any other layout."""
    return y.flatten().view_as(y)
