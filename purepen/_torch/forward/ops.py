"""What a pass that sees each op does about it: before it, or in its place."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from purepen._core.errors import UnsupportedCritic
from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.arrays import Argument, Arguments, Keywords, given
from purepen._torch.checkpoint.attention import KeptAttention, is_worth_keeping
from purepen._torch.checkpoint.blocks import Checkpoints
from purepen._torch.checkpoint.recorder import Recorder
from purepen._torch.compat import patches, private
from purepen._torch.forward import attention, control, flex, multi_head, normalisation, statistics
from purepen._torch.forward.table import REPLACEMENTS
from purepen._torch.functions import intermediates, kernels
from purepen._torch.parameters import Parameters
from purepen._torch.plan import Plan, Route
from purepen._torch.random.draws import is_foreign
from purepen._torch.rules.common import batched
from purepen._torch.seen import Seen
from purepen._torch.state.snapshot import Snapshot
from purepen._torch.state.witness import targets


class Surroundings(Protocol):
    """What a pass needs of its `Run`."""

    parameters: Parameters
    plan: Plan
    seen: Seen
    snapshot: Snapshot
    checkpoints: Checkpoints

    def can_rerun_blocks(self) -> bool: ...
    def held(self) -> dict[int, Tensor]: ...
    def before_write(self, parameters: list[Tensor]) -> None: ...


class Pass(Protocol):
    """`passes.ForwardPass`."""

    run: Surroundings
    route: Route
    is_mode: bool
    seen: Seen
    recorder: Recorder

    def entering(self, fn: Function, *args: Argument, **kwargs: Argument) -> Argument: ...
    def differenced(self, name: str, kernel: Function, args: Arguments, kwargs: Keywords) -> Argument: ...


Handler = Callable[[Pass, Function, Arguments, Keywords], Argument]


class Op(NamedTuple):
    """What a pass does about one function.

    Attributes:
        before: Sees its arguments first, and may return others.
        replacement: Takes the op's own arguments, and runs in its place unless it returns `NotImplemented`.
        instead: Likewise, but it takes the pass and the op too.
    """

    before: Handler | None = None
    replacement: Function | None = None
    instead: Handler | None = None


def before_kernel(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> None:
    """Note a call of code that we cannot see."""
    mode.seen.custom = True
    for operand in (*args, *kwargs.values()):
        if isinstance(operand, Tensor):
            mode.seen.float16 |= operand.dtype is torch.float16


def _leaving_torch(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> None:
    mode.recorder.doubt()
    before_kernel(mode, func, args, kwargs)


def _allocating(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> None:
    """Code that we cannot see may fill it."""
    mode.recorder.doubt()


def _rebinding(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> None:
    mode.recorder.spoil("assigns to a tensor's .data")
    if private.in_transform():  # torch would crash
        raise RuntimeError("Assigning to a tensor's .data is not possible inside torch.func.")


def beneath_transforms(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """Let the critic change its own tensors inside `torch.func`, which forbids that: use the plain ones.

    A write that is differentiated, or differs between samples, is left for `torch.func` to run or refuse.
    """
    if func in private.SETTING_FLAG and isinstance(args[0], nn.Parameter) and not private.is_wrapped(args[0]):
        return private.unseen(functools.partial(func, *args, **kwargs))
    written = [t for t in targets(func, args, kwargs) if t.is_leaf or not torch.is_grad_enabled()]
    if not (own := [t for at in map(xp.address, written) if (t := mode.run.held().get(at)) is not None]):
        return NotImplemented
    mode.recorder.spoil("overwrites its state inside torch.func")
    if any(tensor.requires_grad for tensor in own):
        raise RuntimeError("A trainable parameter cannot be overwritten inside torch.func.")
    mode.seen.changed = True
    mode.run.before_write([tensor for tensor in own if isinstance(tensor, nn.Parameter)])
    operands = [leaf for leaf in private.pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if batched(*operands) or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)):
        return func(*args, **kwargs)
    plain, keywords = private.pytree.tree_map_only(Tensor, torch.func.debug_unwrap, (args, kwargs))
    with private.temporarily_clear_interpreter_stack(), torch.no_grad():
        result = func(*plain, **keywords)
    return next((tensor for tensor in written if torch.func.debug_unwrap(tensor) is result), result)


def _hooking(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> None:
    mode.seen.hook = True
    mode.recorder.spoil("puts a hook on its graph")
    if func is Tensor.register_hook and mode.seen.hooks is not None:
        mode.seen.hooks.append((given(args, kwargs, 1, "hook"), args[0].detach()))


def _differentiating(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """The pass is to hear of the backward pass within this op."""
    try:
        mode.is_mode = False
        return func(*args, **kwargs)
    finally:
        mode.is_mode = True


def _normalising(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    return statistics.prepared(mode.seen, func, args, kwargs)


def _unguarded_alias(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """No tape follows it. Under `torch.func`, `.data` would silently stay differentiable."""
    mode.recorder.doubt()
    return args[0].detach() if func == _DATA and private.in_transform() else func(*args)


def _entered(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    return mode.entering(private.without_dispatch(func), *args, **kwargs)


def _control_flow(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    return mode.entering(control.OPERATORS[func.__name__], *args, **kwargs)


def _other_operator(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """One that takes functions, and so may close over tensors."""
    if not mode.recorder.is_on:
        return NotImplemented
    result = mode.recorder.run([func], args, kwargs)
    if not graph.comes_from(result, (args, kwargs)):
        mode.recorder.spoil(f"gives {func.__name__} a function that closes over a trainable tensor")
    return result


def _flex_attention(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    if not mode.route.order:
        return _other_operator(mode, func, args, kwargs)
    if mode.route.order > 1 and torch.is_grad_enabled():
        return (
            mode.differenced("flex_attention", flex.compiled, args, kwargs)
            if mode.route.differences
            else flex.refuse()
        )
    return _other_operator(mode, flex.compiled, args, kwargs) if mode.recorder.is_on else flex.compiled(*args)


def _keeping_attention(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """In a checkpoint's block, where torch's own op will do. So it has no dropout, and is outside `vmap`."""
    recorder, query, key = mode.recorder, given(args, kwargs, 0, "query"), given(args, kwargs, 1, "key")
    if recorder.is_on and mode.route.order > 1 and is_worth_keeping(query, key) and recorder.may_keep():
        return recorder.call(KeptAttention(func), *args, **kwargs)
    return NotImplemented


def _custom_op(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    if (
        mode.route.differences
        and mode.route.order > 1
        and kernels.lacks_second_derivative(func, args, kwargs)
    ):
        return mode.differenced(str(func), func, args, kwargs)
    return NotImplemented


def _transformed_function(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """An autograd Function's `apply`, under `torch.func`."""
    function, *operands = args
    if function.__name__.startswith(patches.OURS):
        return NotImplemented
    before_kernel(mode, func, operands, kwargs)
    if mode.route.order > 1 and mode.route.differences:
        if intermediates.verdict_on(function, operands) is not intermediates.Verdict.SOUND:
            return mode.differenced(function.__name__, function.apply, operands, kwargs)
    elif mode.route.order > 1:
        obstacle = 'inside torch.func. Use method="batch", outside any transform'
        intermediates.refuse_unless_sound(function, operands, obstacle)
    return NotImplemented


def _in_forward_mode(mode: Pass, func: Function, args: Arguments, kwargs: Keywords) -> None:
    if private.in_forward_mode() and torch.is_grad_enabled():
        raise UnsupportedCritic(
            f"critic_fn uses {func.__name__} in forward mode, whose gradient torch gets silently wrong. "
            "Use torch.autograd.grad in its place, or write the op with torch.linalg.inv, det or lu."
        )


_ATTRIBUTES = vars(Tensor.__base__)
_DATA, REBIND = _ATTRIBUTES["data"].__get__, _ATTRIBUTES["data"].__set__
_BLANK = re.compile(r"(new_)?(empty|zeros|ones|full)(_like|_strided)?")
_BEFORE: dict[Function, Handler] = {
    **dict.fromkeys(statistics.NORMS, _normalising),
    **dict.fromkeys((Tensor.register_hook, _ATTRIBUTES["grad_fn"].__get__), _hooking),
    **dict.fromkeys((Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr), _leaving_torch),
    **dict.fromkeys(
        (torch.slogdet, Tensor.slogdet, torch.linalg.slogdet, torch.logdet, Tensor.logdet), _in_forward_mode
    ),
    **dict.fromkeys((torch.linalg.solve, torch.linalg.solve_ex, torch.linalg.tensorsolve), _in_forward_mode),
    REBIND: _rebinding,
}
_INSTEAD: dict[Function, Handler] = {
    **dict.fromkeys((_DATA, _ATTRIBUTES["grad"].__get__, _ATTRIBUTES["_base"].__get__), _unguarded_alias),
    **dict.fromkeys((torch.autograd.grad, torch.autograd.backward, Tensor.backward), _differentiating),
    F.multi_head_attention_forward: _entered,
    F.scaled_dot_product_attention: _keeping_attention,
    private.mask_is_left_aligned: lambda *_: False,
    private.flatten_rnn_weights: lambda *_: None,
}


_REPLACEMENTS = REPLACEMENTS | attention.REPLACEMENTS | multi_head.REPLACEMENTS | normalisation.REPLACEMENTS
TAKE_THE_ORDER = {*attention.REPLACEMENTS, *multi_head.REPLACEMENTS}
"""The ops whose replacement is told how many times the pass will be differentiated."""


def _shown_to_autocast(
    replacement: Function | None, func: Function, *args: Argument, **kwargs: Argument
) -> Argument:
    """`vmap` takes `func` apart before autocast has seen it, unless `torch.func.grad` comes between them."""

    def call() -> Argument:
        result = replacement(*args, **kwargs) if replacement else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result

    if private.in_transform() and private.is_any_autocast_enabled() and kwargs.get("out") is None:
        return private.within_grad(call)
    return replacement(*args, **kwargs) if replacement else NotImplemented


class _Known(dict[Function, Op]):
    """It is filled as ops are met."""

    def __missing__(self, func: Function) -> Op:
        name = getattr(func, "__name__", "").partition(".")[0]
        before, instead = _BEFORE.get(func), _INSTEAD.get(func)
        if name == "custom_function_call":
            instead = _transformed_function
        elif name == "flex_attention":
            instead = _flex_attention
        elif isinstance(func, private.HigherOrderOperator):
            instead = _control_flow if name in control.OPERATORS else _other_operator
        elif is_foreign(func) or (name.startswith("_") and "attention" in name):
            before, instead = before_kernel, _custom_op
        elif _BLANK.fullmatch(name):
            before = _allocating
        replacement = _REPLACEMENTS.get(func)
        if name in private.hidden_from_autocast_by_vmap() and func not in TAKE_THE_ORDER:
            replacement = functools.partial(_shown_to_autocast, replacement, func)
        return self.setdefault(func, Op(before, replacement, instead))


KNOWN = _Known()
