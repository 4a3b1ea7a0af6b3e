"""One run of the user's code in a sandbox."""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from purepen._core.arrays import Tree
from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch import libraries, sharding
from purepen._torch.compat import patches, private
from purepen._torch.parameters import Parameters, submodules
from purepen._torch.sandbox import stashes
from purepen._torch.sandbox.generators import Generators
from purepen._torch.sandbox.leaves import Leaves
from purepen._torch.sandbox.mode import Mode, Rules
from purepen._torch.sandbox.modules import Modules, UndoLog
from purepen._torch.sandbox.restart import Need, Restart
from purepen._torch.sandbox.seen import Seen
from purepen._torch.sandbox.state import Attribute, State, refill
from purepen._torch.sandbox.tensors import Tensors
from purepen._torch.sandbox.units import Units
from purepen._torch.tape.checkpoints import Checkpoints
from purepen._torch.tape.difference import Unrepeatable, differenced

T = TypeVar("T")


class Surroundings(Protocol):
    """What a pass needs of its `Sandbox`."""

    parameters: Parameters
    generators: Generators
    needs: Collection[Need]
    seen: Seen
    modules: Modules
    leaves: Leaves | None
    stand_ins: dict[int, Tensor]
    shards: dict[int, Tensor]
    guarded: list[Tensor]
    thawed: Sequence[Tensor]

    def stand_in_for_buffers(self, buffers: Sequence[Tensor]) -> None: ...


class Pass(Mode):
    """It is the `patches.Listener` of its thread."""

    def __init__(self, sandbox: Surroundings, state: State, rules: Rules) -> None:
        copies = Need.PARAMETER_COPIES in sandbox.needs
        tensors = Tensors(
            sandbox.stand_ins, sandbox.leaves, state, sandbox.seen, sandbox.shards, copies_parameters=copies
        )
        super().__init__(tensors, sandbox.generators, sandbox.seen, rules)
        self._sandbox, self._modules, self._state = sandbox, sandbox.modules, state
        self._undo = UndoLog()
        self._checkpoints = Checkpoints(self.recorder, self.seen, are_honoured=rules.recomputes)
        self._outer = patches.listeners.get(threading.get_ident())
        self._modes = private.function_modes()
        self._hook: RemovableHandle | None = None
        self._cached = set(private.parametrize_cache())

    def run(self, fn: Callable[..., T], data: Tree, arguments: Sequence[Tree], *, finds_modules: bool) -> T:
        patches.install_for_compiler()
        self.tensors.begin_at(xp.flatten(data)[0])
        self.tensors.guard(self._sandbox.guarded)
        self._enter(self._modules)
        if (sandbox := self._sandbox).parameters.units:
            units = Units(sandbox.parameters, sandbox.shards, self.tensors, self.recorder, self._checkpoints)
            self._override(units.overrides(self.aside))
        for (module, name), attribute in self._state.assigned.items():
            self._assign(module, name, attribute)
        for box, contents in self._state.filled.values():
            refill(box, contents)
        flags = {id(parameter): (parameter, False) for parameter in sandbox.thawed} | self._state.flags
        for parameter, requires_grad in flags.values():
            self.tensors.freeze(parameter, not requires_grad)
        if finds_modules:
            self._hook = register_module_forward_pre_hook(_Finder(self))
        patches.set_listener(self)
        private.set_function_modes([*self._modes, self])
        result = (self._differenced if self.rules.differences else self._called)(fn, data, arguments)
        private.set_function_modes(self._modes)
        if self.tensors.thawed:
            raise Restart(Need.THAWED, self.tensors.thawed)
        if self.generators.was_overruled and Need.EARLY_SEED not in sandbox.needs:
            raise Restart(Need.EARLY_SEED)
        if self._checkpoints.are_stale:
            raise Restart(Need.WHOLE_GRAPH)
        if self.seen.float16 and sandbox.shards:  # each rank scales its backward passes in its own way
            raise Restart(Need.WHOLE_PARAMETERS)
        self.tensors.finish()
        (result,) = self.tensors.operands([result])
        self.seen.changed |= bool(self._state)
        self.seen.hidden |= any(
            isinstance(leaf, Tensor) and not self.seen.made(leaf) for leaf in xp.flatten(result)[0]
        )
        return result

    def _called(self, fn: Callable[..., T], data: Tree, arguments: Sequence[Tree]) -> T:
        first_node, result = private.next_node_number(), fn(data, *arguments)
        with private.function_modes_off():
            self._undo.note_changes(state := self._state)
            if state.assigned or state.filled:
                is_lone = getattr(next(iter(xp.flatten(data)[0]), None), "shape", ())[:1] == (1,)
                stashes.note_stored(state, self.seen, first_node, is_lone=is_lone)
                stashes.note_used(state, result, first_node if self.rules.order == 0 else 0)
        return result

    def _differenced(self, fn: Callable[..., T], data: Tree, arguments: Sequence[Tree]) -> T:
        span = self.recorder.open()
        # Copied on the tape, since the critic may overwrite them.
        first, *rest = private.pytree.tree_map_only(Tensor, Tensor.clone, (data, *arguments))
        result = self._called(fn, first, rest)
        try:
            result, kink = self.aside(differenced, self.recorder, span, data, result)
        except Unrepeatable:
            if self._checkpoints.any_taken:  # what a hook carries out of one is not on the tape
                raise Restart(Need.WHOLE_GRAPH) from None
            raise
        self.seen.kink = self.seen.kink or kink
        return result

    def checkpointed(self, function: Function) -> Function:
        def block(*args: object, **kwargs: object) -> Tree:
            span = self._checkpoints.begin()
            return self.aside(self._checkpoints.end, span, function(*args, **kwargs))

        return block

    def close(self) -> None:
        private.set_function_modes(self._modes)
        patches.set_listener(self._outer)
        if self._hook is not None:
            self._hook.remove()
        self._undo.undo()
        cache = private.parametrize_cache()
        for key in cache.keys() - self._cached if cache else ():  # their graph is about to be freed
            cache.pop(key, None)

    def before_assignment(self, module: nn.Module, name: str) -> None:
        if self.recorder.is_inside:
            self.recorder.spoil("has a custom Function that assigns to a module")
        if id(module) in self._modules.ids:
            self._undo.before_assignment(module, name)

    def before_call(self, module: nn.Module) -> None:
        known = self._modules
        if id(module) in known.all or patches.listeners.get(threading.get_ident()) is not self:
            return
        with private.function_modes_off():
            modules = [part for part in submodules([module]) if id(part) not in known.all]
            if any(map(private.is_lazy, modules)) and Need.INITIALISATION not in self._sandbox.needs:
                raise Restart(Need.INITIALISATION)
            sharding.refuse_closed_over(modules)
            new = known.met(modules, libraries.overrides(modules))
            self._sandbox.stand_in_for_buffers(new.buffers)
            self.tensors.use(self._sandbox.stand_ins)
            self._enter(new)

    def _enter(self, modules: Modules) -> None:
        self._undo.keep_boxes(modules.boxes)
        self.buffers.update(map(id, modules.buffers))
        self.tensors.guard([*modules.buffers, *modules.attributes])
        self._override(modules.overrides)
        for module in modules.replicated:
            self.generators.before_draw()
            for name, buffer in module.named_buffers(recurse=False):
                self._assign(
                    module, name, Attribute.of(module, name)._replace(buffer=self.hidden_operand(buffer))
                )

    def _override(self, overrides: libraries.Overrides) -> None:
        for module, attributes in overrides:
            for name, value in attributes.items():
                self._undo.override(module, name, value)

    def _assign(self, module: nn.Module, name: str, attribute: Attribute) -> None:
        self._undo.assign(module, name, attribute)
        for tensor in attribute.plain, attribute.buffer:
            if isinstance(tensor, Tensor) and not tensor.requires_grad:
                self.buffers.update([id(tensor)] if tensor is attribute.buffer else [])
                self.tensors.guard([tensor])


class _Finder:
    """The global hook by which a pass meets the modules that a function closes over."""

    def __init__(self, current: Pass) -> None:
        self._pass = weakref.ref(current)
        setattr(self, patches.OURS, True)

    def __call__(self, module: nn.Module, args: object) -> None:
        if not torch.compiler.is_dynamo_compiling() and (current := self._pass()) is not None:
            current.before_call(module)
