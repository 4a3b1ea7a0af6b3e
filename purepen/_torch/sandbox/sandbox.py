"""Run the user's code so that nothing of the caller's changes.

The modules run as they are, with their own parameters. What differs is decided for each op, on this thread
alone: `mode.py` sees the op, `tensors.py` chooses its operands, and `modules.py` undoes assignments.
"""

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch import distributed
from purepen._torch.compat import patches, private
from purepen._torch.parameters import Parameters, named_submodules, submodules
from purepen._torch.sandbox.draws import Transcript
from purepen._torch.sandbox.generators import Generators
from purepen._torch.sandbox.leaves import Leaves
from purepen._torch.sandbox.mode import Mode, Rules
from purepen._torch.sandbox.modules import Modules, UndoLog
from purepen._torch.sandbox.restart import Need, Restart
from purepen._torch.sandbox.seen import Seen
from purepen._torch.sandbox.tensors import State, Tensors
from purepen._torch.settings import ensuring

T = TypeVar("T")

patches.install()


class Sandbox:
    """The critic, with `tensors` in place of `parameters.tensors`.

    Attributes:
        leaves: Where the call's graph ends. None inside the caller's `torch.func` transform.
        rules: Those of a pass that is differentiated twice.
        leading: What precedes `x` in the critic's call.
    """

    def __init__(
        self,
        parameters: Parameters,
        generators: Generators,
        needs: Collection[Need],
        *,
        initialising: bool = False,
    ) -> None:
        self.parameters, self.generators, self.needs, self.rules = parameters, generators, needs, Rules(0)
        self.seen, self.modules = Seen(float16=Need.FLOAT16 in needs), Modules(initialising=initialising)
        self.modules.add(parameters.modules, sharded=parameters.sharded)
        self.tensors: Sequence[Tensor] = parameters.tensors
        self.leaves: Leaves | None = None
        self.leading: tuple[object, ...] = ()
        self.stand_ins: dict[int, Tensor] = {}
        self.guarded: list[Tensor] = []

    def bound(self, tensors: Sequence[Tensor], leaves: Leaves | None, rules: Rules) -> "Sandbox":
        """It shares all that this one has learnt, and will learn."""
        bound = object.__new__(Sandbox)
        vars(bound).update(vars(self))
        bound.tensors, bound.leaves, bound.rules = tensors, leaves, rules
        bound.leading, bound.stand_ins = self.parameters.bind(tensors)
        bound.guarded = self.parameters.held(tensors)
        bound.stand_in_for_buffers(self.modules.buffers)
        return bound

    def stand_in(self, tensor: Tensor) -> Tensor:
        """For a tensor from before the call. Most are their own."""
        if self.leaves is not None and id(tensor) not in self.stand_ins:
            leaves = self.leaves
            found = leaves.meet(tensor, set()) if tensor.requires_grad else leaves.add(tensor, wanted=False)
            self.stand_ins[id(tensor)] = found
        return self.stand_ins.get(id(tensor), tensor)

    def stand_in_for_buffers(self, buffers: Sequence[Tensor]) -> None:
        for buffer in buffers:
            if not buffer.requires_grad:
                self.stand_in(buffer)

    def run(
        self,
        fn: Callable[[], T],
        state: State,
        inputs: Sequence[Tensor],
        *,
        order: int,
        finds_modules: bool = False,
        transcript: Transcript | None = None,
    ) -> T:
        """`fn()`, as a pass to be differentiated `order` times. It starts from `state`, and updates that.

        With `finds_modules`, those that it calls are left unchanged too, and not only those already known.
        """
        order = 3 if Need.THIRD_DERIVATIVE in self.needs or not self.rules.fast else order
        this = _Pass(self, state, Rules(self.rules.order and order, *self.rules[1:]))
        this.transcript = transcript
        return ensuring(lambda: this.run(fn, inputs, finds_modules=finds_modules), this.close)

    def watched(self, function: Function, state: State) -> Function:
        """A loss of the user's. It may keep state of its own, and call the critic, which stays unchanged."""

        def in_sandbox(*scores: Tensor) -> Tensor:
            scores = xp.tree_map(Tensor.clone, scores)  # a leaf would pass for a closed-over tensor
            return self.run(lambda: function(*scores), state.copy(), xp.flatten(scores)[0], order=1)

        return in_sandbox

    def named_buffers(self, state: State) -> dict[str, Tensor]:
        """The buffers in `state`, under the names that `load_state_dict` expects."""
        if len(self.parameters.roots) != 1 or not (self.modules.buffers or state.assigned):
            return {}
        named = {}
        for prefix, module in named_submodules(self.parameters.roots[0]):
            for name, own in getattr(module, private.BUFFERS).items():
                held = state.assigned.get((module, name), own)
                if (held := own if held is None else held) is None:
                    continue
                tensor = state.written.get(id(held))
                if tensor is None:
                    tensor = self.stand_ins.get(id(held), held)
                    tensor = tensor.clone() if held is own and tensor.numel() < xp.SMALL else tensor
                named[prefix + name] = tensor.detach()
        return named


class _Pass(Mode):
    """One run of the user's code. It is the `patches.Listener` of its thread."""

    def __init__(self, sandbox: Sandbox, state: State, rules: Rules) -> None:
        copies = Need.PARAMETER_COPIES in sandbox.needs
        tensors = Tensors(sandbox.stand_ins, sandbox.leaves, state, sandbox.seen, copies_parameters=copies)
        super().__init__(tensors, sandbox.generators, sandbox.seen, rules)
        self._sandbox, self._modules, self._state = sandbox, sandbox.modules, state
        self._undo = UndoLog()
        self._outer = patches.listeners.get(threading.get_ident())
        self._modes = private.function_modes()
        self._hook: RemovableHandle | None = None
        self._cached = set(private.parametrize_cache())

    def run(self, fn: Callable[[], T], inputs: Sequence[Tensor], *, finds_modules: bool) -> T:
        patches.install_for_compiler()
        self.tensors.begin_at(inputs)
        self.tensors.guard(self._sandbox.guarded)
        self._enter(self._modules)
        for (module, name), tensor in self._state.assigned.items():
            self._assign_buffer(module, name, tensor)
        if finds_modules:
            self._hook = register_module_forward_pre_hook(_Finder(self))
        patches.set_listener(self)
        private.set_function_modes([*self._modes, self])
        result = fn()
        private.set_function_modes(self._modes)
        self.tensors.finish()
        (result,) = self.tensors.operands([result])
        self._state.assigned.update(self._undo.assigned_buffers())
        self.seen.hidden |= any(
            isinstance(leaf, Tensor) and not self.seen.made(leaf) for leaf in xp.flatten(result)[0]
        )
        return result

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
            distributed.refuse_sharded(modules)
            new = known.met(modules)
            self._sandbox.stand_in_for_buffers(new.buffers)
            self.tensors.use(self._sandbox.stand_ins)
            self._enter(new)

    def _enter(self, modules: Modules) -> None:
        self._undo.keep_boxes(modules.boxes)
        self.buffers.update(map(id, modules.buffers))
        self.tensors.guard([*modules.buffers, *modules.attributes])
        for module, attributes in modules.overrides:
            for name, value in attributes.items():
                self._undo.assign(module, name, value)
        for module in modules.replicated:
            self.generators.before_draw()
            for name, buffer in module.named_buffers(recurse=False):
                self._assign_buffer(module, name, self.hidden_operand(buffer))

    def _assign_buffer(self, module: nn.Module, name: str, tensor: Tensor | None) -> None:
        self._undo.assign(module, name, tensor, private.BUFFERS)
        if tensor is not None and not tensor.requires_grad:
            self.buffers.add(id(tensor))
            self.tensors.guard([tensor])


class _Finder:
    """The global hook by which a pass meets the modules that a function closes over."""

    def __init__(self, current: _Pass) -> None:
        self._pass = weakref.ref(current)
        setattr(self, patches.OURS, True)

    def __call__(self, module: nn.Module, args: object) -> None:
        if not torch.compiler.is_dynamo_compiling() and (current := self._pass()) is not None:
            current.before_call(module)
