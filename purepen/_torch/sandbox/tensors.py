"""Which tensor an op is given in place of each of the caller's. A write goes to a copy, made just before."""

import collections
import weakref
from collections.abc import Container, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from purepen._torch import arrays as xp
from purepen._torch.arrays import Argument
from purepen._torch.compat import private
from purepen._torch.rules.common import batched
from purepen._torch.sandbox.leaves import Leaves
from purepen._torch.sandbox.restart import Need, Restart
from purepen._torch.sandbox.seen import Seen
from purepen._torch.sandbox.state import State, Write

_NO_TENSORS = frozenset((int, float, bool, str, type(None), slice, torch.dtype, torch.Size))


class Tensors:
    """The stand-ins of one pass. It starts from `state`, and adds its own copies to that.

    Args:
        stand_ins: The call's own, by the id of the tensor that the critic holds.
        leaves: None inside a `torch.func` transform, where closed-over tensors are used as they are.
        sharded: The ids of the parameters that have a stand-in only inside their FSDP2 unit.
        copies_parameters: Whether to copy them at once, before a view of one can enter the graph.
    """

    def __init__(
        self,
        stand_ins: dict[int, Tensor],
        leaves: Leaves | None,
        state: State,
        seen: Seen,
        sharded: Container[int],
        *,
        copies_parameters: bool,
    ) -> None:
        self._base, self._leaves, self._state = stand_ins, leaves, state
        self._seen, self._sharded = seen, sharded
        self.copies_parameters = copies_parameters
        self._stand_ins = stand_ins | {number: write.values for number, write in state.written.items()}
        self._first_node = leaves.first_node if leaves else 0
        self._computed: set[private.Node] = set()
        self._unsorted: list[Tensor] = []
        self._guarded: dict[int, dict[int, Tensor]] = collections.defaultdict(dict)
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._ours: set[int] = set()
        self._allocations: set[int] = set()
        self._before_freezing: dict[int, Tensor] = {}
        self.thawed: list[Tensor] = []

    def begin_at(self, inputs: Sequence[Tensor]) -> None:
        """Note the critic's inputs, from which its activations descend."""
        inputs = [tensor for tensor in inputs if tensor is not None]
        self._computed = {tensor.grad_fn for tensor in inputs} - {None}
        self._seen.activations.update(
            (id(tensor), weakref.ref(tensor)) for tensor in inputs if not tensor.is_leaf
        )

    def use(self, stand_ins: dict[int, Tensor]) -> None:
        """For the tensors that have none yet."""
        self._stand_ins = {**stand_ins, **self._stand_ins}

    def swap(self, stand_ins: Mapping[int, Tensor | None]) -> dict[int, Tensor | None]:
        """Use these from now on, and return those that they replace. None is no stand-in."""
        before = {number: self._stand_ins.pop(number, None) for number in stand_ins}
        self._stand_ins.update((number, tensor) for number, tensor in stand_ins.items() if tensor is not None)
        return before

    def set_flag(self, parameter: Tensor, requires_grad: bool) -> bool:
        """For this pass and later ones, if it is a parameter from before the pass. Says whether it was."""
        if not isinstance(parameter, nn.Parameter) or self._is_new(parameter):
            return False
        is_frozen = id(parameter) in self._before_freezing or not parameter.requires_grad
        if requires_grad == is_frozen or id(parameter) in self._state.flags:
            self._state.flags[id(parameter)] = parameter, requires_grad
            self.freeze(parameter, not requires_grad)
        if requires_grad and not parameter.requires_grad:
            self.thawed.append(parameter)
        return True

    def freeze(self, parameter: Tensor, frozen: bool) -> None:
        number = id(parameter)
        if frozen and number not in self._before_freezing:
            (self._before_freezing[number],) = self.operands([parameter])
            self._stand_ins[number] = self._before_freezing[number].detach()
        elif not frozen and number in self._before_freezing:
            self._stand_ins[number] = self._before_freezing.pop(number)

    def guard(self, tensors: Iterable[Tensor]) -> None:
        """Let no write reach these."""
        if not self.copies_parameters:
            self._unsorted += tensors
            return
        for tensor in tensors:
            if id(self.current(tensor)) not in self._ours:
                self._copy_if_trainable(tensor)

    def operands(self, values: Sequence[Argument]) -> Argument:
        """`values` with their stand-ins, also inside lists and tuples. The same object if there are none."""
        swapped, stand_ins, activations = None, self._stand_ins, self._seen.activations
        for index, value in enumerate(values):
            if (number := id(value)) in stand_ins:
                new = stand_ins[number]
            elif type(value) in _NO_TENSORS or (number in activations and activations[number]() is value):
                continue
            elif isinstance(value, Tensor):
                new = self._unlisted(value)
            elif type(value) in (list, tuple) and value and type(value[0]) is not int:
                new = self.operands(value)
            else:
                continue
            if new is not value:
                swapped = swapped or list(values)
                swapped[index] = new
        return values if swapped is None else type(values)(swapped)  # type: ignore[call-arg]

    def _unlisted(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._sharded:
            raise Restart(Need.WHOLE_PARAMETERS)
        if not tensor.requires_grad or private.is_view_made_without_grad(tensor):
            return self._in_copy(tensor) if self._copies else tensor
        node = tensor.grad_fn
        self._seen.hidden |= node is not None
        if self._leaves is None or (node is not None and private.node_number(node) >= self._first_node):
            return tensor
        if node is None and self._is_new(tensor):
            self._leaves.adopt([tensor] if self._leaves.tracks else [])
            return tensor
        leaf = self._leaves.meet(tensor, self._computed)
        if leaf is tensor and tensor not in self._leaves:
            self._seen.hidden = True
            return tensor
        self._base[id(tensor)] = self._stand_ins[id(tensor)] = leaf
        self.guard([tensor])
        return self._stand_ins[id(tensor)]

    def note_allocation(self, tensor: Tensor) -> None:
        with private.function_modes_off():
            self._allocations.add(xp.address(tensor))

    def _is_new(self, tensor: Tensor) -> bool:
        """Whether the critic allocated it in this pass, as for a layer that it builds and initialises."""
        with private.function_modes_off():
            return bool(self._allocations) and xp.address(tensor) in self._allocations

    def finish(self) -> None:
        """A copy that the critic froze is still among the leaves to differentiate by."""
        for number, (target, copy, is_counted) in self._state.written.items():
            if not is_counted and private.version(copy):
                self._state.written[number] = Write(target, copy, True)
            if self.copies_parameters and self._leaves and copy in self._leaves:
                copy.requires_grad_()

    def before_writing(self, targets: Sequence[Argument]) -> None:
        """Call this with the tensors that an op will overwrite, before asking for its operands."""
        for target in targets:
            if type(target) in (tuple, list):
                self.before_writing(target)
            elif isinstance(target, Tensor):
                if id(target) in self._sharded:
                    raise Restart(Need.WHOLE_PARAMETERS)
                (operand,) = self.operands([target])
                if operand.is_leaf or target.is_leaf or not torch.is_grad_enabled():
                    self._copy_memory_of(operand)

    def _copy_memory_of(self, target: Tensor) -> None:
        """Copy whatever is guarded in the memory of `target`, an operand."""
        if id(target) in self._ours:
            return
        with private.function_modes_off():
            for tensor in self._unsorted:
                self._guarded[xp.address(self.current(tensor))][id(tensor)] = tensor
            self._unsorted = []
            address = xp.address(target)
            if address not in self._guarded or address in self._allocations:
                return
            sharers = list(self._guarded.pop(address).values())
            if any(map(self._is_trainable, sharers)):
                raise Restart(Need.PARAMETER_COPIES)
            first = self.current(sharers[0])
            size = (
                0
                if address < 0
                else torch.func.debug_unwrap(first).untyped_storage().nbytes() // first.element_size()
            )
            is_whole = address < 0 or (first.numel() == size and first.is_contiguous())
        whole = (first if is_whole else first.as_strided((size,), (1,), 0)).clone()
        self._copies[address] = first, whole
        for tensor in sharers:
            current = self.current(tensor)
            self._keep(tensor, whole if is_whole and current is first else self._in_copy(current))

    def is_ours(self, tensor: Tensor) -> bool:
        """Whether it lies in a copy that this pass made."""
        return id(tensor) in self._ours or any(
            xp.address(tensor) == xp.address(c) for _, c in self._copies.values()
        )

    def current(self, tensor: Tensor) -> Tensor:
        return self._stand_ins.get(id(tensor), tensor)

    def _is_trainable(self, tensor: Tensor) -> bool:
        base = self._base.get(id(tensor), tensor)
        return base.requires_grad or private.is_wrapped(base)

    def _copy_if_trainable(self, tensor: Tensor) -> None:
        leaves = self._leaves
        if leaves is not None and tensor.requires_grad and id(tensor) not in self._base:
            return  # until an op uses it, since it may be a leftover whose graph is spent
        base = self._base.get(id(tensor), tensor)
        if not self._is_trainable(tensor):
            self._unsorted.append(tensor)
        elif leaves is None or private.is_wrapped(base) or not tensor.is_leaf:
            self._keep(tensor, self._stand_ins.get(id(tensor), base).clone())
        else:
            self._keep(tensor, leaves.copy(base, self._stand_ins.get(id(tensor), base)))

    def _keep(self, tensor: Tensor, copy: Tensor) -> None:
        earlier = self._state.written.get(id(tensor))
        self._state.written[id(tensor)] = Write(tensor, copy, earlier is not None and earlier.is_counted)
        self._stand_ins[id(tensor)] = self._stand_ins[id(copy)] = copy
        self._ours.add(id(copy))

    def _in_copy(self, view: Tensor) -> Tensor:
        """The same view of the copy, if `view` is of memory that has one."""
        with private.function_modes_off():
            found = self._copies.get(xp.address(view))
        if found is None or batched(view):
            return view
        first, whole = found
        whole = whole if view.dtype == first.dtype else whole.flatten().view(view.dtype)
        return whole.as_strided(view.shape, view.stride(), view.storage_offset())
