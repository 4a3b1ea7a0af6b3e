"""Which sort of forward pass the critic, or a loss of the user's, runs in."""

from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.attempt import Attempt
from purepen._torch.distributed.units import Units
from purepen._torch.forward.passes import ForwardPass
from purepen._torch.forward.substituting import Substituting


def forward_pass(attempt: Attempt, order: int, *, sees_ops: bool = False) -> ForwardPass:
    """A pass that will be differentiated `order` times."""
    route, replaced = attempt.route, attempt.stand_ins.by_id
    if route.order and route.order != (order := 2 if attempt.traits.inner_gradient else order):
        route = route._replace(order=order)
    attempt.begin_pass()
    if not replaced:
        return ForwardPass(attempt, route, replaces=sees_ops or attempt.replaces())
    forward = Substituting(attempt, route, replaces=True)
    forward.stand_ins = dict(replaced)
    if attempt.parameters.units:
        Units(forward, attempt.stand_ins.shards).replace_hooks()
    return forward


def as_a_pass(attempt: Attempt, loss: Function, *, guards_scores: bool) -> Function:
    """The loss, which sees the critic as the passes left it, and may change it too."""

    def own(tensor: Tensor) -> Tensor:
        """A leaf cannot be overwritten, and a small tensor is cheap to guard from that."""
        return tensor.clone() if tensor.is_leaf or (guards_scores and xp.is_small(tensor)) else tensor

    def in_its_pass(*given: Tree) -> Tree:
        given = xp.tree_map(own, given)
        with forward_pass(attempt, 1) as forward:
            found = loss(*given)
        return forward.returned(found)

    return in_its_pass
