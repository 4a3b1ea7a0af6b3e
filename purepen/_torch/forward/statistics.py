"""Running statistics, which a norm's kernel overwrites though its name does not say so."""

import torch
from torch import Tensor
from torch.nn import functional as F

from purepen._core.options import Function
from purepen._torch.arrays import Arguments, Keywords, given
from purepen._torch.rules.common import batched
from purepen._torch.seen import Seen

# Where running_mean stands in each spelling of a norm with statistics, and the flag that updates them.
NORMS: dict[Function, tuple[int, str]] = {
    F.batch_norm: (1, "training"),
    torch.batch_norm: (3, "training"),
    torch.native_batch_norm: (3, "training"),
    torch.ops.aten.batch_norm.default: (3, "training"),
    F.instance_norm: (1, "use_input_stats"),
    torch.instance_norm: (3, "use_input_stats"),
}


def updated(func: Function, args: Arguments, kwargs: Keywords) -> list[Tensor]:
    """The running statistics that a call of one of `NORMS` overwrites."""
    names = enumerate(("running_mean", "running_var"), NORMS[func][0])
    found = [given(args, kwargs, *place) for place in names] if _is_training(func, args, kwargs) else []
    return [statistic for statistic in found if statistic is not None]


def prepared(seen: Seen, func: Function, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    """The arguments of one of `NORMS`. Under `vmap` it gets no statistics, which each sample would update."""
    (first, flag), training = NORMS[func], _is_training(func, args, kwargs)
    args, kwargs = list(args), dict(kwargs)
    x = args.pop(0) if args else kwargs.pop("input")
    seen.batch_norm |= training and flag == "training" and (x.requires_grad or batched(x))
    # torch's CPU kernel misreads a lone sample whose strides are channels-last but for the batch's.
    args.insert(0, x.contiguous() if x.shape[:1] == (1,) else x)
    for position, name in enumerate(("running_mean", "running_var"), first):
        if (statistic := given(args, kwargs, position, name)) is None:
            continue
        if not training:
            statistic = statistic.detach()
        elif batched(x) and not batched(statistic):
            statistic, seen.statistics = None, True
        if len(args) > position:
            args[position] = statistic
        else:
            kwargs[name] = statistic
    return tuple(args), kwargs


def _is_training(func: Function, args: Arguments, kwargs: Keywords) -> bool:
    return bool(args[5] if len(args) > 5 else kwargs.get(NORMS[func][1], func is F.instance_norm))
