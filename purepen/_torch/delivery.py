"""What `backward()` on a call's value does besides handing out its gradient."""

from torch import Tensor

from purepen._torch import attach
from purepen._torch.attach import Stored
from purepen._torch.attempt import Attempt
from purepen._torch.compat import private
from purepen._torch.distributed import libraries, sharding
from purepen._torch.engine import Result


def attached(attempt: Attempt, result: Result, *, is_plain: bool) -> Tensor:
    """The value, which delivers the gradient. A gradient that `is_plain` is autograd's own."""
    wrappers, origins, pullback = attempt.modules.wrappers, attempt.stand_ins.origins, result.pullback
    shared = _shared_between_ranks(attempt) if wrappers.found or attempt.parameters.units else {}
    leaves = list(dict.fromkeys([*result.leaves, *shared]) if shared else result.leaves)
    if not (leaves := leaves or [tensor for tensor in attempt.stand_ins.tensors if tensor.requires_grad]):
        return result.value
    originals = [origins.get(leaf, leaf) for leaf in leaves] if origins else leaves
    for original in originals if origins else ():
        if not original.requires_grad:  # the critic has unfrozen its stand-in
            original.requires_grad_()
    libraries.refuse_private_optimiser(originals)
    linked, is_deferred = attach.may_have_gradients(pullback, len(leaves)), not isinstance(pullback, Stored)
    if shared or is_deferred:
        # Zeros in place of None: every rank must take part in each reduction, and a hook needs a tensor.
        pairs, idle = zip(leaves, originals, strict=True), wrappers.idle()
        zeros = [leaf in shared or (is_deferred and private.have_hooks([own])) for leaf, own in pairs]
        linked = [(linked[index] or zeros[index]) and leaf not in idle for index, leaf in enumerate(leaves)]
        pullback = attach.with_zeros(pullback, originals, zeros)
    if sparse := attempt.modules.sparse:
        pullback = attach.sparse(pullback, originals, sparse, is_native=is_plain and not wrappers.found)
    if units := attempt.parameters.units:
        is_averaged = bool(attempt.parameters.left_sharded) and not is_deferred
        pullback = sharding.in_step(pullback, units, is_averaged=is_averaged)
    value = attach.attach(result.value, originals, pullback, linked)
    return wrappers.announce(value) if wrappers.found else value


def _shared_between_ranks(attempt: Attempt) -> dict[Tensor, None]:
    if attempt.parameters.units:
        return {tensor: None for tensor in attempt.stand_ins.tensors if tensor.requires_grad}
    return {
        tensor: None
        for tensor in attempt.modules.wrappers.parameters()
        if id(tensor) not in attempt.stand_ins.by_id
    }
