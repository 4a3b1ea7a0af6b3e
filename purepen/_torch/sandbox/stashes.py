"""The differentiable tensors that a critic stores on itself. Their graph ends with the call."""

from collections.abc import Hashable, Iterator

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from purepen._core.arrays import Tree
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.compat import private
from purepen._torch.compat.private import Node, pytree
from purepen._torch.sandbox.seen import Seen
from purepen._torch.sandbox.state import State


def note_stored(state: State, seen: Seen, first: float, *, is_lone: bool) -> None:
    """After a pass whose nodes start at `first`. If it `is_lone` sample's, one element need not be a loss."""
    for place, name, tensor in _stored(state):
        if any(private.node_number(node) >= first for node in _nodes(tensor)):
            seen.stored.add(place)
            if tensor.numel() == 1 and not (is_lone and tensor.ndim):
                state.unused.append((name, tensor))


def note_used(state: State, output: Tree, first: float) -> None:
    """Only nodes from `first` on count, since the oracle cannot follow one from another pass."""
    if state.unused:
        tensors = (leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor))
        behind = graph.behind(node for tensor in tensors for node in _nodes(tensor))
        used = {node for node in behind if private.node_number(node) >= first}
        state.unused = [(name, tensor) for name, tensor in state.unused if used.isdisjoint(_nodes(tensor))]


def unused_loss(state: State) -> str | None:
    """Where one is left. One that a later pass overwrote would have been lost by hand too."""
    unused, state.unused = state.unused, []
    left = {id(tensor) for _, _, tensor in _stored(state)} if unused else ()
    return next((name for name, tensor in unused if id(tensor) in left), None)


def refusal(name: str) -> ValueError:
    return ValueError(
        f"critic_fn stored a differentiable number in {name}, and nothing used it. The call keeps no graph, "
        "so it could not train the critic later. If it is a loss, read it in your loss= or extra= function, "
        'as in extra=lambda real, fake: D.balance_loss; with chunk_size, method="vmap" or backend="jax", '
        "have critic_fn return it instead. If it is only logged, detach it."
    )


def spent(tensor: Tensor) -> Tensor:
    """Its values. If a gradient was to be had of the call, `backward()` through them raises."""
    tensor = tensor.detach()
    if torch.is_grad_enabled() and xp.is_inexact(tensor):
        tensor.requires_grad_().register_hook(unserializable_hook(_refuse))
    return tensor


def without_graph(value: Tree) -> Tree:
    """The same object, if it has none."""
    if isinstance(value, Tensor):
        return value if value.is_leaf else spent(value)
    leaves = pytree.tree_leaves(value) if isinstance(value, list | tuple | dict) else ()
    has_graph = any(isinstance(leaf, Tensor) and not leaf.is_leaf for leaf in leaves)
    return pytree.tree_map_only(Tensor, without_graph, value) if has_graph else value


def mark_spent(state: State, seen: Seen) -> State:
    """For the state of passes under `no_grad`, which stand in for those that were `seen`."""
    if not private.in_transform():
        for key in filter(seen.stored.__contains__, list(state.assigned)):
            new = state.assigned[key]
            state.assigned[key] = new._replace(plain=pytree.tree_map_only(Tensor, spent, new.plain))
        for number in filter(seen.stored.__contains__, list(state.filled)):
            box, contents = state.filled[number]
            state.filled[number] = box, pytree.tree_map_only(Tensor, spent, contents)
    return state


def _refuse(gradient: Tensor | None) -> None:
    if gradient is not None:
        raise RuntimeError(
            "The critic stored this tensor during a purepen call, which keeps no graph, so backward() cannot "
            "pass through it. Detach it; or have critic_fn return it, and compute its loss in extra= or in "
            "gradient_loss's loss=."
        )


def _stored(state: State) -> Iterator[tuple[Hashable, str, Tensor]]:
    places: list[tuple[Hashable, str, Tree]] = [
        *((key, f"{type(key[0]).__name__}.{key[1]}", new.plain) for key, new in state.assigned.items()),
        *((key, f"a module's {type(box).__name__}", new) for key, (box, new) in state.filled.items()),
    ]
    for place, name, value in places:
        leaves = [value] if isinstance(value, Tensor) else pytree.tree_leaves(value)
        yield from ((place, name, leaf) for leaf in leaves if isinstance(leaf, Tensor))


def _nodes(tensor: Tensor) -> Iterator[Node]:
    """Under `torch.func` it may have one at each level."""
    while True:
        if tensor.grad_fn is not None:
            yield tensor.grad_fn
        if not private.is_wrapped(tensor):
            return
        tensor = torch.func.debug_unwrap(tensor, recurse=False)
