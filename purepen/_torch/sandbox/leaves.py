"""The caller's tensors that gradients belong to, and the leaves at which the call's graph ends."""

import collections
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from purepen._core.terms import add_up
from purepen._torch import graph
from purepen._torch.arrays import Argument
from purepen._torch.compat import private
from purepen._torch.sandbox.restart import Need, Restart

Gradients = list[Tensor | None]
"""One for each leaf, or fewer if leaves were added later. None is no gradient."""


class Leaves:
    """`originals[i]` is owed the gradient of `tensors[i]`.

    An ordinary parameter is its own leaf, since `autograd.grad` changes nothing. Any other tensor has a
    *stand-in*: one with hooks, which would fire twice, or with an older graph, which would be freed.

    Attributes:
        tracks: Whether any trainable tensor that the critic uses is owed a gradient, or only those added.
        copies: Whether every tensor has a stand-in with memory of its own, for a gradient taken later.
        dtype: If given, the dtype of every floating-point stand-in.
        is_closed: Whether the engine cannot take more leaves.
        is_shared: Whether the call's graph may run on into one of the caller's, which must not be freed.
        passed_over: Whether the critic used a trainable tensor that is owed nothing.
    """

    def __init__(self, *, tracks: bool, copies: bool = False, dtype: torch.dtype | None = None) -> None:
        self.tracks, self.copies, self.dtype = tracks, copies, dtype
        self.originals: list[Tensor] = []
        self.tensors: list[Tensor] = []
        self.is_closed = self.is_shared = self.passed_over = False
        self.first_node = private.next_node_number()
        self._original_of: dict[int, Tensor] = {}
        self._met: dict[int, tuple[Tensor, Tensor]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._original_of

    def original_of(self, leaf: Tensor) -> Tensor | None:
        return self._original_of.get(id(leaf))

    def add(self, tensor: Tensor, *, wanted: bool) -> Tensor:
        """`tensor` if it will serve as it is, else a stand-in. It requires a gradient if one is `wanted`."""
        if tensor.requires_grad == wanted and not (self.copies or self.dtype or tensor.is_inference()):
            if not wanted:
                return tensor
            if tensor.is_leaf and not private.has_hooks(tensor):
                return self._register(tensor, tensor)
        return self.stand_in(tensor, wanted=wanted)

    def stand_in(self, tensor: Tensor, *, wanted: bool) -> Tensor:
        leaf = tensor.data  # unlike detach(), leaves the original's version counter alone
        if self.dtype is not None and leaf.is_floating_point():
            leaf = leaf.to(self.dtype)
        if self.copies or leaf.is_inference():
            leaf = leaf.clone()
        if isinstance(tensor, nn.Parameter) and type(leaf) is Tensor:
            leaf = leaf.as_subclass(type(tensor))
        vars(leaf).update({name: value for name, value in vars(tensor).items() if name not in vars(leaf)})
        return self._register(leaf.requires_grad_(), tensor) if wanted else leaf

    def add_input(self, value: Argument) -> Argument:
        """For data and options, where `requires_grad` says whether a gradient is wanted."""
        if not isinstance(value, Tensor) or not (value.requires_grad or self.copies):
            return value
        return self.stand_in(value, wanted=self.tracks and value.requires_grad)

    def copy(self, leaf: Tensor, values: Tensor) -> Tensor:
        """Another leaf for the same original, with a copy of `values`."""
        with private.unobserved():
            copy = values.detach().clone()
            return (
                self._register(copy.requires_grad_(), self._original_of[id(leaf)]) if leaf in self else copy
            )

    def meet(self, tensor: Tensor, computed: set[private.Node]) -> Tensor:
        """What to use for a tensor that requires a gradient, is not a parameter and has no new node.

        `computed` holds nodes that are known to be this call's, and gains those that turn out to be.
        """
        if id(tensor) in self._met:
            return self._met[id(tensor)][1]
        if private.is_wrapped(tensor):
            return tensor
        if tensor.grad_fn is not None and self._descends_from_ours(tensor, computed):
            return tensor
        if tensor in self and self._original_of[id(tensor)] is not tensor:
            return tensor
        with private.unobserved():
            self.passed_over |= not self.tracks
            self._met[id(tensor)] = tensor, self.add(tensor, wanted=self.tracks)
        return self._met[id(tensor)][1]

    def adopt(self, leaves: Iterable[Tensor]) -> None:
        """Take in trainable tensors that entered the graph unseen, as they do on another thread."""
        for leaf in leaves:
            if leaf not in self:
                self._register(leaf, leaf)
                self.is_shared = True

    def owe_through(self, tensors: Sequence[Tensor]) -> None:
        """Note that `tensors` are differentiated by other means, so that no path to them is cut."""
        self._original_of.update((id(tensor), tensor) for tensor in tensors)

    def by_tensor(
        self, gradients: Gradients, tensors: Sequence[Tensor], stand_ins: Sequence[Tensor]
    ) -> Gradients:
        """A dense gradient or None for each of `tensors`: the sum over its stand-in and its other leaves."""
        listed, parts = set(map(id, stand_ins)), collections.defaultdict(list)
        for original, leaf, gradient in zip(self.originals, self.tensors, gradients, strict=False):
            if gradient is not None:
                parts[id(leaf if id(leaf) in listed else original)].append(gradient.to_dense())
        found: Gradients = []
        for tensor, stand_in in zip(tensors, stand_ins, strict=True):
            own = [part.to(stand_in.dtype) for key in {id(tensor), id(stand_in)} for part in parts[key]]
            found.append(add_up(own) if own else None)
        return found

    def _register(self, leaf: Tensor, original: Tensor) -> Tensor:
        if id(leaf) not in self._original_of:
            if self.is_closed:
                raise Restart(Need.AUTOGRAD)
            self._original_of[id(leaf)] = original
            self.originals.append(original)
            self.tensors.append(leaf)
        return leaf

    def _descends_from_ours(self, tensor: Tensor, computed: set[private.Node]) -> bool:
        """Another thread numbers its nodes apart, and an accelerator runs backward passes on its own."""
        nodes = graph.nodes_behind([tensor], computed)
        parents = {parent for node in nodes for parent, _ in node.next_functions}
        ours = [leaf for leaf in graph.leaves_among(nodes) if leaf in self]
        if not nodes or parents & computed or any(self._original_of[id(leaf)] is not leaf for leaf in ours):
            computed.add(tensor.grad_fn)
            return True
        if ours and not self.tracks:  # such as a weight that was computed from a parameter before the call
            self.is_shared = True
            return True
        return False


def accumulate(total: Gradients, more: Sequence[Tensor | None], weight: float = 1) -> None:
    """Add `weight` times `more`, which may be the longer, into `total`."""
    total.extend([None] * (len(more) - len(total)))
    for index, gradient in enumerate(more):
        if gradient is not None:
            old = total[index]
            if old is None:
                total[index] = gradient if weight == 1 else gradient * weight
            else:
                total[index] = old.add(gradient, alpha=weight)
