"""The caller's tensors that gradients belong to, and the leaves that stand in for them during a call.

The call's graphs end at the stand-ins, so they never touch the caller's `.grad`, hooks or older graphs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from purepen._torch import private
from purepen._torch.private import Node


class Sources:
    """`originals[i]` is owed the gradient of `leaves[i]`.

    Args:
        tracks: Whether any tensor that requires a gradient becomes a source when the critic uses it.
        copies: Whether stand-ins own their memory, for gradients that are taken after the call.
        dtype: If given, the dtype of every floating-point stand-in.
    """

    def __init__(self, *, tracks: bool, copies: bool = False, dtype: torch.dtype | None = None) -> None:
        self.tracks, self.dtype = tracks, dtype
        self.copies = copies
        self.originals: list[Tensor] = []
        self.leaves: list[Tensor] = []
        self.escaped: list[Tensor] = []
        self.stand_ins: dict[int, Tensor] = {}
        self._alive: list[Tensor] = []
        self._first_node = private.next_node_number()
        self._computed: set[Node] = set()

    def begin_pass(self, inputs: Sequence[Tensor]) -> None:
        """Note the critic's inputs, from which its activations descend."""
        self._computed = {tensor.grad_fn for tensor in inputs} - {None}

    def add(self, tensor: Tensor, wanted: bool) -> Tensor:
        """A stand-in for `tensor`, which requires a gradient if one is `wanted`."""
        leaf = tensor.data  # unlike detach(), leaves the original's version counter alone
        if self.dtype is not None and leaf.is_floating_point():
            leaf = leaf.to(self.dtype)
        if self.copies or leaf.is_inference():
            leaf = leaf.clone()
        if wanted:
            self.originals.append(tensor)
            self.leaves.append(leaf.requires_grad_())
            self.stand_ins[id(leaf)] = leaf
        self._alive.append(tensor)
        return leaf

    def add_input(self, value: Any) -> Any:
        """For data and options, where `requires_grad` says whether a gradient is wanted."""
        return self.add(value, self.tracks and value.requires_grad) if isinstance(value, Tensor) else value

    def stand_in(self, tensor: Tensor) -> Tensor:
        """For a tensor that requires a gradient: itself if this call computed it, else its stand-in."""
        known = self.stand_ins.get(id(tensor))
        if known is not None:
            return known
        node = tensor.grad_fn
        if (node is not None and private.node_number(node) >= self._first_node) or private.is_wrapped(tensor):
            return tensor
        if private.is_view_made_without_grad(tensor) or (node is not None and self._descends_from_ours(node)):
            return tensor
        with private.unobserved():
            self.stand_ins[id(tensor)] = leaf = self.add(tensor, self.tracks)
        return leaf

    def _descends_from_ours(self, start: Node) -> bool:
        """Another thread numbers its nodes apart, and an accelerator runs backward passes on its own."""
        pending, seen = [start], {None, start}
        for node in pending:
            leaf = getattr(node, "variable", None)
            if node in self._computed or (leaf is not None and self.stand_ins.get(id(leaf)) is leaf):
                self._computed.add(start)
                return True
            fresh = {parent for parent, _ in node.next_functions} - seen
            seen |= fresh
            pending += fresh
        return False

    def adopt(self, nodes: Sequence[Node], ours: Sequence[Tensor]) -> None:
        """Find trainable tensors that entered the graph unseen: through TorchScript or a custom function."""
        leaves = (getattr(node, "variable", None) for node in nodes if not node.next_functions)
        self.adopt_tensors([leaf for leaf in leaves if leaf is not None], ours)

    def adopt_tensors(self, leaves: Sequence[Tensor], ours: Sequence[Tensor] = ()) -> None:
        for leaf in leaves:
            if self.stand_ins.get(id(leaf)) is not leaf and not any(
                leaf is known for known in (*ours, *self.escaped)
            ):
                self.escaped.append(leaf)
                self.originals.append(leaf)
                self.leaves.append(leaf)


def accumulate(total: list[Tensor | None], more: Sequence[Tensor | None]) -> None:
    """Add `more`, which may be the longer, into `total`."""
    total.extend([None] * (len(more) - len(total)))
    for index, gradient in enumerate(more):
        if gradient is not None:
            old = total[index]
            total[index] = gradient if old is None else old + gradient
