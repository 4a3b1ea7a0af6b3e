"""Which sort of forward pass the critic, or a loss of the user's, runs in."""

from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.distributed.units import Units
from purepen._torch.forward.passes import ForwardPass
from purepen._torch.forward.substituting import SeekingOriginals, Substituting
from purepen._torch.run import Run


def forward_pass(run: Run, order: int, *, sees_ops: bool = False) -> ForwardPass:
    """A pass that will be differentiated `order` times."""
    route, replaces = run.route, sees_ops or run.replaces()
    if route.order and route.order != (order := 2 if run.plan.inner_gradient else order):
        route = route._replace(order=order)
    run.begin_pass()
    if not run.stand_ins.by_id or (run.plan.swapped.issuperset(run.stand_ins.by_id) and not run.replaces()):
        return ForwardPass(run, route, replaces=replaces)
    if not run.replaces():
        return SeekingOriginals(run, route, replaces=replaces)
    forward = Substituting(run, route, replaces=True)
    forward.stand_ins = dict(run.stand_ins.by_id)
    if run.parameters.units:
        Units(forward, run.stand_ins.shards).replace_hooks()
    return forward


def as_a_pass(run: Run, loss: Function, *, guards_scores: bool) -> Function:
    """The loss, which sees the critic as the passes left it, and may change it too."""

    def own(tensor: Tensor) -> Tensor:
        """A leaf cannot be overwritten, and a small tensor is cheap to guard from that."""
        return tensor.clone() if tensor.is_leaf or (guards_scores and xp.is_small(tensor)) else tensor

    def in_its_pass(*given: Tree) -> Tree:
        given = xp.tree_map(own, given)
        with forward_pass(run, 1) as forward:
            found = loss(*given)
        return forward.returned(found)

    return in_its_pass
