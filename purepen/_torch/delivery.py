"""What `backward()` on a call's value does besides handing out its gradient."""

import functools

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
    wrappers, origins, pullback = run.modules.wrappers, run.stand_ins.origins, result.pullback
    shared = _shared_between_ranks(run) if wrappers.found or run.parameters.units else {}
    leaves = list(dict.fromkeys([*result.leaves, *shared]) if shared else result.leaves)
    if not (leaves := leaves or [tensor for tensor in run.stand_ins.tensors if tensor.requires_grad]):
        return result.value
    originals = [origins.get(leaf, leaf) for leaf in leaves] if origins else leaves
    libraries.refuse_private_optimiser(originals)
    linked, is_deferred = attach.may_have_gradients(pullback, len(leaves)), not isinstance(pullback, Stored)
    if shared or is_deferred:
        # Zeros in place of None: every rank must take part in each reduction, and a hook needs a tensor.
        pairs, idle = zip(leaves, originals, strict=True), wrappers.idle()
        zeros = [leaf in shared or (is_deferred and private.have_hooks([own])) for leaf, own in pairs]
        linked = [(linked[index] or zeros[index]) and leaf not in idle for index, leaf in enumerate(leaves)]
        pullback = attach.with_zeros(pullback, originals, zeros)
    if sparse := run.modules.sparse:
        pullback = attach.sparse(pullback, originals, sparse, is_native=is_plain and not wrappers.found)
    if thawed := run.seen.thawed:
        pullback = attach.after(functools.partial(attach.thaw_during_backward, thawed), pullback)
    if advance is not None:
        pullback = wrappers.sharing_state(delivering(advance, pullback))
    if units := run.parameters.units:
        is_averaged = bool(run.parameters.left_sharded) and not is_deferred
        pullback = sharding.in_step(pullback, units, is_averaged=is_averaged)
    try:
        for parameter in thawed:  # or it would get no edge
            parameter.requires_grad_(True)
        value = attach.attach(result.value, originals, pullback, linked)
        return wrappers.announce(value) if wrappers.found else value
    finally:
        for parameter in thawed:
            parameter.requires_grad_(False)


def delivering(advance: Update, pullback: Pullback) -> Pullback:
    return attach.after(functools.partial(advance, in_backward=True), pullback)


def _shared_between_ranks(run: Run) -> dict[Tensor, None]:
    if run.parameters.units:
        return {tensor: None for tensor in run.stand_ins.tensors if tensor.requires_grad}
    return {
        tensor: None for tensor in run.modules.wrappers.parameters() if id(tensor) not in run.stand_ins.by_id
    }
