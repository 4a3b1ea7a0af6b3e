"""What `backward()` on a call's value does besides handing out its gradient."""

import functools
from collections.abc import Iterable

from torch import Tensor

from purepen._core.stats import Update
from purepen._torch import attach
from purepen._torch.attach import Pullback, Stored
from purepen._torch.compat import private
from purepen._torch.distributed import libraries, sharding
from purepen._torch.engine import Result
from purepen._torch.run import Run


def attached(run: Run, result: Result, advance: Update | None, *, is_plain: bool) -> Tensor:
    """The value, which delivers the gradient and the state. A gradient that `is_plain` is autograd's own."""
    modules, parameters, origins, pullback = (
        run.modules,
        run.parameters,
        run.stand_ins.origins,
        result.pullback,
    )
    leaves, is_deferred = list(result.leaves), not isinstance(pullback, Stored)
    if shared := _shared_between_ranks(run):
        leaves = list(dict.fromkeys([*leaves, *shared]))
    leaves = leaves or [tensor for tensor in run.stand_ins.tensors if tensor.requires_grad]
    if not leaves:
        return result.value
    originals = [origins.get(leaf, leaf) for leaf in leaves] if origins else leaves
    libraries.refuse_private_optimiser(originals)
    linked = attach.may_have_gradients(pullback, len(leaves))
    if shared or is_deferred:
        # Every rank must take part in each reduction; and a hook that has an edge must not get None.
        idle = modules.wrappers.idle()
        zeros = [
            leaf in shared or (is_deferred and private.have_hooks([own]))
            for leaf, own in zip(leaves, originals, strict=True)
        ]
        linked = [
            (has or gets) and leaf not in idle for leaf, has, gets in zip(leaves, linked, zeros, strict=True)
        ]
        pullback = attach.with_zeros(pullback, originals, zeros)
    if modules.sparse:
        pullback = attach.sparse(
            pullback, originals, modules.sparse, is_native=is_plain and not modules.wrappers.found
        )
    if thawed := run.seen.thawed:
        pullback = attach.after(functools.partial(attach.thaw_during_backward, thawed), pullback)
    if advance is not None:
        pullback = modules.wrappers.sharing_state(delivering(advance, pullback))
    if parameters.units:
        pullback = sharding.in_step(
            pullback, parameters.units, is_averaged=bool(parameters.left_sharded) and not is_deferred
        )
    try:
        _set_flags(thawed, True)  # or they would get no edge
        return modules.wrappers.announce(attach.attach(result.value, originals, pullback, linked))
    finally:
        _set_flags(thawed, False)


def delivering(advance: Update, pullback: Pullback) -> Pullback:
    return attach.after(functools.partial(advance, in_backward=True), pullback)


def _shared_between_ranks(run: Run) -> dict[Tensor, None]:
    if run.parameters.units:
        return {tensor: None for tensor in run.stand_ins.tensors if tensor.requires_grad}
    return {
        tensor: None for tensor in run.modules.wrappers.parameters() if id(tensor) not in run.stand_ins.by_id
    }


def _set_flags(parameters: Iterable[Tensor], requires_grad: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(requires_grad)
