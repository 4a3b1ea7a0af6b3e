"""The function mode that sees every torch call in a pass: it gives each op its operands, and its rule."""

import functools
import re
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from purepen._core.errors import UnsupportedCritic
from purepen._core.options import Function
from purepen._torch import graph, intermediates, zeros
from purepen._torch.arrays import Argument
from purepen._torch.compat import patches, private
from purepen._torch.compat.patches import APPLY_IS_NATIVE
from purepen._torch.rules import table
from purepen._torch.rules.rule import Rule
from purepen._torch.sandbox import draws, statistics
from purepen._torch.sandbox.draws import Arguments, Keywords, Transcript, given
from purepen._torch.sandbox.generators import Generators
from purepen._torch.sandbox.restart import Need, Restart
from purepen._torch.sandbox.seen import Seen
from purepen._torch.sandbox.tensors import Tensors
from purepen._torch.sandbox.witness import writes_first_operand
from purepen._torch.tape.recorder import Recorder

T = TypeVar("T")
REBIND = vars(Tensor.__base__)["data"].__set__
_SETTING_FLAG = (Tensor.requires_grad_, vars(Tensor.__base__)["requires_grad"].__set__)
_HOOKING = (Tensor.register_hook, vars(Tensor.__base__)["grad_fn"].__get__)
_ACCUMULATING = (torch.autograd.backward, Tensor.backward)
_DIFFERENTIATING = (torch.autograd.grad, *_ACCUMULATING)
_ASKING = frozenset(
    [
        vars(Tensor.__base__)[name].__get__
        for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_meta")
    ]
    + [
        Tensor.dim,
        Tensor.size,
        Tensor.numel,
        Tensor.is_floating_point,
        private.set_grad_enabled,
        private.reset_hooks,
    ]
)
_FACTORY = re.compile(r"(new_)?(empty|zeros|ones|full|rand|randn|eye|tensor|arange|linspace)(_like)?")
_ALIASES = [vars(Tensor.__base__)[name].__get__ for name in ("data", "grad", "_base")]
_BLANK = re.compile(r"(new_)?(empty|zeros|ones|full)(_like|_strided)?")
_LEAVING_TORCH = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)


class Rules(NamedTuple):
    """Which rules a pass takes.

    Attributes:
        order: How many times it will be differentiated. With 0 it takes none, and runs as it is written.
        fast: Whether to take those for speed.
        merging: Whether to take them even where they do not pay, as `engines/merge.py` needs.
        prunes: Whether the second backward pass could stay out of the forward graph, since no loss enters it.
        differences: Whether the second derivative is a central difference of first ones.
        recomputes: Whether checkpoints are honoured, and not just called.
        fills_grad: Whether the gradient goes to `.grad`, where None and zeros differ.
    """

    order: int
    fast: bool = True
    merging: bool = False
    prunes: bool = True
    differences: bool = False
    recomputes: bool = False
    fills_grad: bool = False


class _Op(NamedTuple):
    """What is known of a function before it is called.

    Attributes:
        only_asks: It returns no tensor and changes none.
        sets_flag: It sets `requires_grad`.
        is_factory: It allocates the tensor that it returns.
        is_doubtful: Code that we cannot see may write to what it returns.
        lowest, rule, highest: Its rule for one derivative, for this pass, and for any number.
        prepare: Sees its arguments first, and may change them.
        instead: Runs in its place if no rule does.
    """

    only_asks: bool
    sets_flag: bool
    is_factory: bool
    is_doubtful: bool
    lowest: Rule | None
    rule: Rule | None
    highest: Rule | None
    draws_if: draws.Condition | None
    prepare: Callable[["Mode", Function, Arguments, Keywords], tuple[Arguments, Keywords]] | None
    instead: Callable[["Mode", Function, Arguments, Keywords], Argument] | None


class Mode(TorchFunctionMode):
    """`buffers` holds the ids of the tensors that code which we cannot see is taken to write to."""

    def __init__(self, tensors: Tensors, generators: Generators, seen: Seen, rules: Rules) -> None:
        self.tensors, self.generators, self.seen, self.rules = tensors, generators, seen, rules
        self.recorder = Recorder(generators.device, tensors.is_ours)
        self.buffers: set[int] = set()
        self.transcript: Transcript | None = None
        self._ops = _known_ops(rules.order, rules.fast)
        self._is_in_hidden_call = False

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Arguments = (), kwargs: Keywords | None = None
    ) -> Argument:
        op = self._ops.get(func) or self._ops.setdefault(func, _describe(func, self.rules))
        if op.only_asks and not kwargs:
            return func(self.tensors.current(args[0]), *args[1:])
        held = args, (kwargs := kwargs or {})
        if op.sets_flag and self.tensors.set_flag(
            args[0], given(args, kwargs, 1, "requires_grad") in (None, True)
        ):
            return args[0] if func is Tensor.requires_grad_ else None
        is_hidden = APPLY_IS_NATIVE and private.in_custom_function()
        if may_draw := bool(is_hidden or (op.draws_if and op.draws_if(args, kwargs))):
            self.generators.before_draw(kwargs.get("generator"))
        if is_hidden and self.rules.order > 1 and not self._is_in_hidden_call:
            self._refuse_if_unrepaired()
        if op.prepare:
            args, kwargs = op.prepare(self, func, args, kwargs)
        if kwargs:
            kwargs = self._keywords(args, kwargs)
        args = self.tensors.operands(args)
        is_swapped = args is not held[0] or kwargs is not held[1]

        rule, recorder = self._rule_for(op, types, args, kwargs) if op.highest else None, self.recorder
        flat_input = (
            getattr(given(args, kwargs, 0, "input"), "grad_fn", None) if rule and rule.is_flat else None
        )
        if recorder.is_on:
            if is_hidden:
                recorder.spoil("holds a Function's apply by name, which this torch hides")
            result = self._recorded(op, func, rule, args, kwargs, may_draw=may_draw)
        else:
            if recorder.is_inside and (is_swapped or kwargs.get("generator")):
                recorder.spoil("has a custom Function that uses state which it is not given")
            result = rule.replacement(*args, **kwargs) if rule else NotImplemented
        if result is NotImplemented:
            result = op.instead(self, func, args, kwargs) if op.instead else func(*args, **kwargs)
        self._note(result)
        if flat_input is not None and type(result) is Tensor:
            zeros.mark(result, [flat_input])
            self.seen.pruned = True
        if op.is_factory and type(result) is Tensor:
            self.tensors.note_allocation(result)
        if self.transcript is not None:
            self.transcript.note(func, held, result)
        return _as_held(result, (args, kwargs), held) if is_swapped else result

    def hidden_operand(self, tensor: Tensor) -> Tensor:
        """For a module that runs where no mode sees it."""
        self.recorder.spoil("runs a module in TorchScript, or on other threads")
        return self._hidden_operand(tensor)

    def _hidden_operand(self, tensor: Tensor) -> Tensor:
        with private.function_modes_off():
            if id(tensor) in self.buffers:
                self.tensors.before_writing([tensor])
            return self.tensors.operands([tensor])[0]

    def call_hidden(self, fn: Function, args: Arguments, kwargs: Keywords) -> Argument:
        """Call code that no mode sees: it may draw, and write to the buffers that it is given."""
        self.generators.before_draw()
        self.seen.hidden = True
        args, kwargs = private.pytree.tree_map_only(Tensor, self._hidden_operand, (args, kwargs))
        if isinstance(function := getattr(fn, "__self__", None), type):
            if self.seen.custom_calls is not None:
                with private.unobserved():
                    copies = private.pytree.tree_map_only(Tensor, graph.fresh, args)
                self.seen.custom_calls.append((function, copies))
            if self.rules.order > 1 and torch.is_grad_enabled():
                better = self.aside(intermediates.twice_differentiable, function, args)
                fn = fn if better is function else better.apply
        outer, recorder = self._is_in_hidden_call, self.recorder
        try:
            self._is_in_hidden_call = True
            result = recorder.run([fn], args, kwargs, draws=True) if recorder.is_on else fn(*args, **kwargs)
        finally:
            self._is_in_hidden_call = outer
        with private.function_modes_off():
            self._note(result)
        return result

    def _refuse_if_unrepaired(self) -> None:
        """For a custom Function whose `apply` went unseen."""
        if call := private.running_function():
            obstacle = "when the critic holds its apply by name, on this torch. Call Function.apply afresh"
            self.aside(intermediates.refuse_unless_sound, *call, obstacle)

    def aside(self, fn: Callable[..., T], *args: object) -> T:
        """Our own code in the middle of the pass, which neither the mode nor the patches are to see."""
        modes = private.function_modes()
        try:
            private.set_function_modes([mode for mode in modes if mode is not self])
            with patches.unheard():
                self._note(result := fn(*args))
            return result
        finally:
            private.set_function_modes(modes)

    def _rule_for(self, op: _Op, types: Sequence[type], args: Arguments, kwargs: Keywords) -> Rule | None:
        if private.in_transform():  # where no one knows how many derivatives are to come
            rule = op.highest
        else:
            # An op on parameters alone lies off the path from the input, and is differentiated only once.
            on_path = any(map(_may_be_activation, args)) or any(map(_may_be_activation, kwargs.values()))
            rule = op.rule if on_path or private.is_tracing() else op.lowest
            self.seen.only_twice |= rule is not op.highest
        if rule is None or "out" in kwargs or (types and types != (Tensor,)):
            return None
        # No mark can be followed through a transform, or by a gradient of the user's own.
        if rule.is_flat and (self.rules.order > 2 or (self.rules.fills_grad and private.in_transform())):
            return None
        is_wanted = self.rules.merging or (rule.prunes and self.rules.prunes)
        return rule if is_wanted or not rule.pays or rule.pays(*args, **kwargs) else None

    def _recorded(
        self, op: _Op, func: Function, rule: Rule | None, args: Arguments, kwargs: Keywords, *, may_draw: bool
    ) -> Argument:
        """The op's result, or `NotImplemented` if it is not a step of the tape."""
        if op.is_doubtful:
            self.recorder.doubt()
        result = NotImplemented
        if rule:
            result = self.recorder.run([rule.replacement, func], args, kwargs, draws=may_draw)
        if result is NotImplemented and not op.instead and func not in _ALIASES:
            result = self.recorder.run([func], args, kwargs, draws=may_draw)
        if isinstance(func, private.HigherOrderOperator) and not graph.comes_from(result, (args, kwargs)):
            self.recorder.spoil(f"gives {func.__name__} a function that closes over a trainable tensor")
        return result

    def _entered(self, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
        """For a function written in Python, so that the rules apply inside it."""
        below = private.function_modes()
        try:
            private.set_function_modes([*below, self])
            return private.without_dispatch(func)(*args, **kwargs)
        finally:
            private.set_function_modes(below)

    def _note(self, result: Argument) -> None:
        kind = type(result)
        if kind is Tensor:
            if not result.is_leaf:
                self.seen.activations[id(result)] = weakref.ref(result)
            if result.dtype is torch.float16:
                self.seen.float16 = True
        elif kind is list or issubclass(kind, tuple):
            for part in result:
                self._note(part)

    def _keywords(self, args: Arguments, kwargs: Keywords) -> Keywords:
        if kwargs.get("inplace"):
            self.tensors.before_writing(args[:1])
        elif kwargs.get("out") is not None:
            self.tensors.before_writing([kwargs["out"]])
        elif kwargs.get("max_norm") is not None:
            self.tensors.before_writing(args[1:2])
        values = tuple(kwargs.values())
        swapped = self.tensors.operands(values)
        return kwargs if swapped is values else dict(zip(kwargs, swapped, strict=True))

    def _in_place(self, func: Function, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        if func == REBIND:
            self.recorder.spoil("assigns to a tensor's .data")
            if private.in_transform():  # torch would crash
                raise RuntimeError("Assigning to a tensor's .data is not possible inside torch.func.")
        self.tensors.before_writing([given(args, kwargs, 0, "tensor")])
        return args, kwargs

    def _hooking(self, func: Function, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        self.seen.hook = self.seen.hidden = True
        self.recorder.spoil("puts a hook on its graph")
        if func is Tensor.register_hook and self.seen.hooks is not None:
            self.seen.hooks.append((given(args, kwargs, 1, "hook"), args[0].detach()))
        return self._in_place(func, args, kwargs) if func is Tensor.register_hook else (args, kwargs)

    def _hidden(self, func: Function, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        self.seen.hidden = True
        self.tensors.before_writing([arg for arg in (*args, *kwargs.values()) if id(arg) in self.buffers])
        is_function = args and isinstance(args[0], type) and issubclass(args[0], torch.autograd.Function)
        if is_function and self.rules.order > 1 and not args[0].__name__.startswith(patches.OURS):
            obstacle = 'inside torch.func. Use method="batch", outside any transform'
            self.aside(intermediates.refuse_unless_sound, args[0], self.tensors.operands(args[1:]), obstacle)
        return args, kwargs

    def _differentiating(
        self, func: Function, args: Arguments, kwargs: Keywords
    ) -> tuple[Arguments, Keywords]:
        self.seen.hidden = True
        self.recorder.spoil("takes a gradient in its forward pass")
        if func in _ACCUMULATING and not self.tensors.copies_parameters:
            raise Restart(Need.PARAMETER_COPIES)
        if kwargs.get("create_graph") and not self.rules.order:
            raise UnsupportedCritic(
                'backend="jax" and crosscheck follow a forward pass, but critic_fn calls autograd.grad or '
                'backward() with create_graph=True inside it. Use backend="torch".'
            )
        if kwargs.get("create_graph") and (self.seen.only_twice or self.seen.pruned):
            raise Restart(Need.THIRD_DERIVATIVE)
        return args, kwargs

    def _summing(self, func: Function, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        self.seen.batch_norm |= statistics.is_batch_norms(func, args, kwargs)
        return args, kwargs

    def _normalising(self, func: Function, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        return statistics.guarded(self.tensors, self.seen, func, args, kwargs)


def _as_held(
    result: Argument, used: tuple[Arguments, Keywords], held: tuple[Arguments, Keywords]
) -> Argument:
    """An op that returns its operand returns the critic's own tensor: `self.n += 1` assigns no copy."""
    if not isinstance(result, Tensor):
        return result
    if result is used[1].get("out"):
        return held[1]["out"]
    return held[0][0] if held[0] and result is used[0][0] else result


def _may_be_activation(value: object) -> bool:
    if isinstance(value, Tensor):
        return not value.is_leaf
    return isinstance(value, list | tuple) and any(map(_may_be_activation, value))


@functools.cache
def _known_ops(order: int, fast: bool) -> dict[Function, _Op]:
    """Filled as ops are met."""
    return {}


def _describe(func: Function, rules: Rules) -> _Op:
    lowest, own, highest = (
        table.rules_for(order, fast=rules.fast).get(func) if rules.order else None
        for order in (1 if rules.order < 3 else 3, rules.order, 3)
    )
    name = getattr(func, "__name__", "").partition(".")[0]
    prepare = None
    if func in statistics.NORMS:
        prepare = Mode._normalising
    elif func in statistics.SUMS:
        prepare = Mode._summing
    elif func in _HOOKING:
        prepare = Mode._hooking
    elif func in _DIFFERENTIATING:
        prepare = Mode._differentiating
    elif writes_first_operand(name):
        prepare = Mode._in_place
    elif func in _LEAVING_TORCH or draws.is_foreign(func):
        prepare = Mode._hidden
    instead = {F.multi_head_attention_forward: Mode._entered, private.mask_is_left_aligned: lambda *_: False}
    return _Op(
        func in _ASKING,
        func in _SETTING_FLAG,
        bool(_FACTORY.fullmatch(name)),
        bool(_BLANK.fullmatch(name)) or func in _LEAVING_TORCH or func in _ALIASES,
        lowest,
        own,
        highest,
        draws.draws_if(func),
        prepare,
        instead.get(func),
    )
