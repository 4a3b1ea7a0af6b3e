"""What a pass that sees each op does about it: before it, or in its place."""

import functools
import re
from collections.abc import Callable

import torch
from torch import Tensor, linalg, nn
from torch.nn import functional as F

from purepen._core.errors import UnsupportedCritic
from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch import graph
from purepen._torch.arrays import Argument, Arguments, Keywords, given
from purepen._torch.checkpoint.attention import KeptAttention, is_worth_keeping
from purepen._torch.checkpoint.tape import first_of
from purepen._torch.compat import patches, private, trees
from purepen._torch.forward import attention, control, flex, statistics
from purepen._torch.forward.mode import PassMode
from purepen._torch.forward.multi_head import multi_head
from purepen._torch.forward.table import ENTERED, REPLACEMENTS
from purepen._torch.functions import intermediates, kernels
from purepen._torch.random.draws import is_foreign
from purepen._torch.rules.common import batched
from purepen._torch.rules.normalisation.layouts import may_be_misread

Handler = Callable[[PassMode, Function, Arguments, Keywords], Argument]
"""Gives an op's result, or `NotImplemented` for the op to run as it is."""


def note_kernel(mode: PassMode, args: Arguments, kwargs: Keywords) -> None:
    """Note a call of code that we cannot see."""
    mode.seen.custom = True
    for operand in (*args, *kwargs.values()):
        if isinstance(operand, Tensor):
            mode.seen.float16 |= operand.dtype is torch.float16


def _leaving_torch(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    note_kernel(mode, args, kwargs)
    return _allocating(mode, func, args, kwargs)


def _allocating(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """Code that we cannot see may fill the tensor."""
    mode.recorder.doubt()
    return NotImplemented


def _rebinding(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    mode.recorder.spoil("assigns to a tensor's .data")
    if private.in_transform():  # torch would crash
        raise RuntimeError("Assigning to a tensor's .data is not possible inside torch.func.")
    return NotImplemented


def beneath_transforms(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """Let the critic change its own tensors inside `torch.func`, which forbids that: use the plain ones.

    A write that is differentiated, or differs between samples, is left for `torch.func` to run or refuse.
    """
    if func in private.SETTING_FLAG and isinstance(args[0], nn.Parameter) and not private.is_wrapped(args[0]):
        return private.unseen(functools.partial(func, *args, **kwargs))
    written = [t for t in _targets(func, args, kwargs) if t.is_leaf or not torch.is_grad_enabled()]
    if not (own := [t for at in map(xp.address, written) if (t := mode.attempt.held().get(at)) is not None]):
        return NotImplemented
    mode.recorder.spoil("overwrites its state inside torch.func")
    if any(tensor.requires_grad for tensor in own):
        raise RuntimeError("A trainable parameter cannot be overwritten inside torch.func.")
    mode.seen.changed = True
    mode.attempt.before_write([tensor for tensor in own if isinstance(tensor, nn.Parameter)])
    operands = trees.tensors((args, kwargs))
    if batched(*operands) or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)):
        return func(*args, **kwargs)
    plain, keywords = private.pytree.tree_map_only(Tensor, torch.func.debug_unwrap, (args, kwargs))
    with private.temporarily_clear_interpreter_stack(), torch.no_grad():
        result = func(*plain, **keywords)
    return next((tensor for tensor in written if torch.func.debug_unwrap(tensor) is result), result)


def _targets(func: Function, args: Arguments, kwargs: Keywords) -> list[Tensor]:
    """The tensors that an op overwrites, by its name, since `torch.func` refuses it before any kernel."""
    is_in_place = _IN_PLACE.fullmatch(_name_of(func)) or kwargs.get("inplace")
    return trees.tensors(given(args, kwargs, 0, "tensor") if is_in_place else kwargs.get("out"))


def _hooking(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    mode.seen.hook = True
    mode.recorder.spoil("puts a hook on its graph")
    if func is Tensor.register_hook and mode.seen.hooks is not None:
        mode.seen.hooks.append((given(args, kwargs, 1, "hook"), args[0].detach()))
    return NotImplemented


def _requires_grad(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """Under `vmap`, torch says no of every activation, so a hook on its gradient would be left out."""
    tensor = args[0]
    while private.is_vmapped(tensor):
        tensor = torch.func.debug_unwrap(tensor, recurse=False)
    return func(tensor)


def _differentiating(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """The pass is to hear of the backward pass within this op."""
    try:
        mode.is_mode = False
        return func(*args, **kwargs)
    finally:
        mode.is_mode = True


def _replacing(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """The oracle, whose order is 0, sees torch's own ops."""
    ours = replacement_of(func) if mode.route.order else None
    return mode.call([ours, func] if ours else [func], args, kwargs)


def _normalising(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    out = {"out": kwargs["out"]} if "out" in kwargs else {}
    result = _replacing(mode, func, statistics.prepared(mode.seen, func, args, kwargs), out)
    if not (mode.route.order and isinstance(result, Tensor) and result.is_cpu) or batched(result):
        return result
    # `layouts.mend` does not see the graph of a checkpoint's replay, or of a transform.
    shape = (1, *result.shape[1:]) if func is torch.instance_norm else result.shape
    if may_be_misread(shape) and result.is_contiguous():
        return mode.call([statistics.with_contiguous_cotangent], (result,), {})
    return result


def _unguarded_alias(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """No tape follows it. Under `torch.func`, `.data` would silently stay differentiable."""
    mode.recorder.doubt()
    return args[0].detach() if func == _DATA and private.in_transform() else func(*args)


def _entered(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    return mode.entering(_body_of(func), *args, **kwargs)


def _multi_head(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    return mode.entering(multi_head if mode.route.order else _body_of(func), *args, **kwargs)


def _control_flow(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    return mode.entering(control.OPERATORS[func.__name__], *args, **kwargs)


def _other_operator(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """Handle an operator that takes functions, and so may close over tensors."""
    if not mode.recorder.is_on:
        return NotImplemented
    result = mode.recorder.run([func], args, kwargs)
    if not graph.comes_from(result, (args, kwargs)):
        mode.recorder.spoil(f"gives {func.__name__} a function that closes over a trainable tensor")
    return result


def _flex_attention(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    if not mode.route.order:
        return _other_operator(mode, func, args, kwargs)
    if mode.route.order > 1 and torch.is_grad_enabled():
        return (
            mode.differenced("flex_attention", flex.compiled, args, kwargs)
            if mode.route.differences
            else flex.refuse()
        )
    return _other_operator(mode, flex.compiled, args, kwargs) if mode.recorder.is_on else flex.compiled(*args)


def _attention(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """Replace attention; or, where torch's own op will do, let a checkpoint's block keep its results."""
    recorder, order = mode.recorder, mode.route.order
    if order and attention.is_needed(order, *args, **kwargs):
        return mode.call([attention.attention, func], args, kwargs)
    query, key = given(args, kwargs, 0, "query"), given(args, kwargs, 1, "key")
    if recorder.is_on and order > 1 and is_worth_keeping(query, key) and recorder.may_keep():
        return recorder.call(KeptAttention(func), *args, **kwargs)
    return NotImplemented


def _custom_op(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    note_kernel(mode, args, kwargs)
    may_difference = mode.route.differences and mode.route.order > 1
    if may_difference and kernels.lacks_second_derivative(func, args, kwargs):
        return mode.differenced(str(func), func, args, kwargs)
    return NotImplemented


def _transformed_function(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    """An autograd Function's `apply`, under `torch.func`."""
    function, *operands = args
    if function.__name__.startswith(patches.OURS):
        return NotImplemented
    note_kernel(mode, operands, kwargs)
    if mode.route.order > 1 and mode.route.differences:
        if intermediates.verdict_on(function, operands) is not intermediates.Verdict.SOUND:
            return mode.differenced(function.__name__, function.apply, operands, kwargs)
    elif mode.route.order > 1:
        obstacle = 'inside torch.func. Use method="batch", outside any transform'
        intermediates.refuse_unless_sound(function, operands, obstacle)
    return NotImplemented


def _in_forward_mode(mode: PassMode, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
    if private.in_forward_mode() and torch.is_grad_enabled():
        raise UnsupportedCritic(
            f"critic_fn uses {func.__name__} in forward mode, whose gradient torch gets silently wrong. "
            "Use torch.autograd.grad in its place, or write the op with torch.linalg.inv, det or lu."
        )
    return NotImplemented


_ATTRIBUTES, _body_of = vars(Tensor.__base__), functools.cache(private.without_dispatch)
_DATA = _ATTRIBUTES["data"].__get__
ASKING = frozenset(
    [_ATTRIBUTES[name].__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "is_meta")]
    + [Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point]
)
"""Questions about a tensor. Models ask many, and a pass has nothing to do about them."""
_BLANK = re.compile(r"(new_)?(empty|zeros|ones|full)(_like|_strided)?")
_IN_PLACE = re.compile(r"(?!requires_grad_)\w*[^_]_|__setitem__|__i(?!nt_|ndex_|ter_|nvert_)\w+")
_HANDLERS: dict[Function, Handler] = {
    **dict.fromkeys(ENTERED, _entered),
    **dict.fromkeys(statistics.NORMS, _normalising),
    **dict.fromkeys(
        (F.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default), _attention
    ),
    **dict.fromkeys((Tensor.register_hook, _ATTRIBUTES["grad_fn"].__get__), _hooking),
    **dict.fromkeys((Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr), _leaving_torch),
    **dict.fromkeys((torch.slogdet, Tensor.slogdet, torch.logdet, Tensor.logdet), _in_forward_mode),
    **dict.fromkeys((linalg.slogdet, linalg.solve, linalg.solve_ex, linalg.tensorsolve), _in_forward_mode),
    **dict.fromkeys((_DATA, _ATTRIBUTES["grad"].__get__, _ATTRIBUTES["_base"].__get__), _unguarded_alias),
    **dict.fromkeys((torch.autograd.grad, torch.autograd.backward, Tensor.backward), _differentiating),
    _ATTRIBUTES["data"].__set__: _rebinding,
    _ATTRIBUTES["requires_grad"].__get__: _requires_grad,
    F.multi_head_attention_forward: _multi_head,
    private.mask_is_left_aligned: lambda *_: False,
    private.flatten_rnn_weights: lambda *_: None,
}


@functools.lru_cache(1024)
def handler_of(func: Function) -> Handler | None:
    name = _name_of(func)
    if func in _HANDLERS:
        return _HANDLERS[func]
    if name == "custom_function_call":
        return _transformed_function
    if name == "flex_attention":
        return _flex_attention
    if isinstance(func, private.HigherOrderOperator):
        return _control_flow if name in control.OPERATORS else _other_operator
    if is_foreign(func) or (name.startswith("_") and "attention" in name):
        return _custom_op
    return _replacing if replacement_of(func) else _allocating if _BLANK.fullmatch(name) else None


@functools.lru_cache(1024)
def replacement_of(func: Function) -> Function | None:
    if _name_of(func) in private.hidden_from_autocast_by_vmap():
        return functools.partial(_shown_to_autocast, REPLACEMENTS.get(func), func)
    return REPLACEMENTS.get(func)


def _shown_to_autocast(
    ours: Function | None, func: Function, *args: Argument, **kwargs: Argument
) -> Argument:
    """`vmap` takes `func` apart before autocast has seen it, unless `torch.func.grad` comes between them."""
    if private.in_transform() and private.is_any_autocast_enabled() and kwargs.get("out") is None:
        return private.within_grad(lambda: first_of([ours, func] if ours else [func], args, kwargs)[0])
    return ours(*args, **kwargs) if ours else NotImplemented


def _name_of(func: Function) -> str:
    return getattr(func, "__name__", "").partition(".")[0]
