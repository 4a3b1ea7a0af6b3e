"""The differentiable tensors that a critic stores on itself. Their graph ends with the call."""

from collections.abc import Collection, Hashable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import unserializable_hook

from purepen._core.arrays import Tree
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.compat import private
from purepen._torch.compat.private import Node, pytree
from purepen._torch.restore.state import Edit, Special, State
from purepen._torch.seen import Seen


class Used:
    """The graph behind what the passes returned."""

    def __init__(self) -> None:
        self._nodes, self._numbers = list[Node](), set[int]()
        self._owners: list[Tensor] = []  # on older torch, a custom Function's node lives no longer than these

    def add(self, tree: Tree) -> None:
        for tensor in _tensors_in(tree):
            self._nodes += (nodes := list(nodes_of(tensor)))
            self._owners += [tensor for node in nodes if isinstance(node, BackwardCFunction)]

    def settle(self, known: Collection[Node] = ()) -> set[int]:
        """The nodes' numbers, which keep no graph alive. Some of the nodes may be `known` already."""
        self._numbers.update(map(private.node_number, [*known, *graph.behind(self._nodes, known)]))
        self._nodes, self._owners = [], []
        return self._numbers


def unused_loss(state: State, seen: Seen, first: float, used: Used, *, is_lone: bool) -> Edit | None:
    """Where passes whose nodes start at `first` left a number that nothing `used` depends on.

    If the batch `is_lone` sample, one element need not be a loss. All that they stored is noted in `seen`.
    """
    numbers = []
    for edit in state.edits:
        for tensor in _tensors_in(edit.new):
            if any(private.node_number(node) >= first for node in nodes_of(tensor)):
                seen.stored.add(_place(edit))
                numbers += [(edit, tensor)] if tensor.numel() == 1 and not (is_lone and tensor.ndim) else []
    behind = used.settle() if numbers else set()
    return next(
        (e for e, tensor in numbers if behind.isdisjoint(map(private.node_number, nodes_of(tensor)))), None
    )


def nodes_of(tree: Tree) -> Iterator[Node]:
    """Under `torch.func` a tensor may have one at each level."""
    for tensor in _tensors_in(tree):
        while True:
            if tensor.grad_fn is not None:
                yield tensor.grad_fn
            if not private.is_wrapped(tensor):
                break
            tensor = torch.func.debug_unwrap(tensor, recurse=False)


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
    if all(tensor.is_leaf for tensor in _tensors_in(value)):
        return value
    return pytree.tree_map_only(Tensor, lambda tensor: tensor if tensor.is_leaf else spent(tensor), value)


def mark_spent(state: State, seen: Seen) -> None:
    """For the state of passes under `no_grad`, which stand in for those that were `seen`."""
    for number, edit in enumerate(() if private.in_transform() else state.edits):
        if _place(edit) in seen.stored:
            state.edits[number] = edit._replace(new=pytree.tree_map_only(Tensor, spent, edit.new))


def note_spent(state: State, seen: Seen, unused: Collection[Tensor], modules: Iterable[nn.Module]) -> None:
    """`unused_loss` for compiled passes, whose tensors are `spent` already, and known if `unused`."""
    for edit in state.edits:
        tensors = [t for t in _tensors_in(edit.new) if t.requires_grad and not isinstance(t, nn.Parameter)]
        seen.stored.update([_place(edit)] if tensors else [])
        if not set(unused).isdisjoint(tensors):
            seen.stash = seen.stash or name_of(edit.box, edit.key, modules)


def name_of(held: object, key: object, modules: Iterable[nn.Module]) -> str:
    """Of a tensor or a box that one of the modules holds, or of that box's entry."""
    for module in modules:
        own = vars(module)
        tables = [own, *(own.get(table, {}) for table in (private.BUFFERS, private.PARAMETERS))]
        if key is not Special.CONTENTS and any(held is table for table in tables):
            return f"{type(module).__name__}.{key}"
        for name, value in (item for table in tables for item in table.items()):
            if value is held:
                return f"{type(module).__name__}.{name}"
    return f"a {type(held).__name__} in params"


def _refuse(gradient: Tensor | None) -> None:
    if gradient is not None:
        raise RuntimeError(
            "The critic stored this tensor during a purepen call, which keeps no graph, so backward() cannot "
            "pass through it. Detach it; or have critic_fn return it, and compute its loss in extra= or in "
            "gradient_loss's loss=."
        )


def _place(edit: Edit) -> Hashable:
    return id(edit.box), edit.key


def _tensors_in(tree: Tree) -> list[Tensor]:
    return [leaf for leaf in xp.flatten(tree)[0] if isinstance(leaf, Tensor)]
