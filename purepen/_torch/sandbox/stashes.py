"""Notice a loss that a critic leaves on itself, for the training loop to pick up."""

from torch import Tensor

from purepen._core.arrays import Tree
from purepen._torch import graph
from purepen._torch.compat import private
from purepen._torch.compat.private import pytree
from purepen._torch.sandbox.state import State


def stashed_loss(state: State, output: Tree, first: float) -> str | None:
    """Where a pass, whose nodes start at `first`, left a differentiable number that `output` does not use."""
    places: list[tuple[str, Tree]] = [
        *((f"{type(module).__name__}.{name}", new.plain) for (module, name), new in state.assigned.items()),
        *((f"a module's {type(box).__name__}", contents) for box, contents in state.filled.values()),
    ]
    found = [
        (name, leaf.grad_fn)
        for name, value in places
        for leaf in ([value] if isinstance(value, Tensor) else pytree.tree_leaves(value))
        if isinstance(leaf, Tensor)
        and not leaf.ndim
        and leaf.grad_fn is not None
        and private.node_number(leaf.grad_fn) >= first
    ]
    if not found:
        return None
    used = set(graph.nodes_behind(leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)))
    return next((name for name, node in found if node not in used), None)
