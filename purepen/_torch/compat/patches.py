"""The parts of torch that purepen wraps, because a graph shows them too late or not at all: checkpoints,
`Function.apply`, a gradient or forward mode inside the critic, and a loss's gradient that no mode sees.

Each wrapper is put in place once and left there, so no interrupt and no second thread can catch it half done.
It calls straight through unless its own thread has a `Listener`, or a `LossListener` may need to refuse.
"""

import functools
import inspect
import threading
import weakref

import torch
import torch.utils.checkpoint
from torch.autograd import Function as Custom
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode

from purepen._core.options import Function
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.compat import private, trees

OURS = "Purepen"
"""The name of each of our autograd Functions starts so; `torch.func` keeps nothing else of a class."""


class Listener(TorchFunctionMode):
    """What the wrappers report to. While it `is_mode`, it hears nothing from within an op that it handles."""

    is_mode = False

    def call_function(self, apply: Function, args: Arguments, kwargs: Keywords) -> Argument:
        raise NotImplementedError

    def leaves_checkpoints_to_torch(self) -> bool:
        """Whether torch's own non-reentrant `checkpoint` will do."""
        raise NotImplementedError

    def checkpointed(self, block: Function) -> Function:
        """`block`, as that of a checkpoint that can be differentiated twice."""
        raise NotImplementedError

    def differentiate(
        self, backward: Function, starts: Arguments, ends: Arguments, *, records: bool
    ) -> Argument:
        raise NotImplementedError

    def needs_to_replace(self) -> None:
        raise NotImplementedError


class LossListener(TorchFunctionMode):
    """A mode that is asked before TorchScript or another thread takes a gradient, which it would not see."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        _losses[id(self)] = self

    def before_unseen(self, operands: Arguments, where: str, remedy: str) -> None:
        raise NotImplementedError


_losses = weakref.WeakValueDictionary[int, LossListener]()


class _Local(threading.local):
    listener: Listener | None = None


local = _Local()


def listener() -> Listener | None:
    if torch.compiler.is_dynamo_compiling() or (found := local.listener) is None:  # as Dynamo can trace it
        return None
    return None if found.is_mode and found not in private.function_modes() else found


def unheard(fn: Function, *args: Argument, **kwargs: Argument) -> Argument:
    """Call code in the middle of a pass, of which the listener is to hear and see nothing."""
    if (found := local.listener) is None:
        return fn(*args, **kwargs)
    modes = private.function_modes()
    try:
        local.listener = None
        private.set_function_modes([mode for mode in modes if mode is not found])
        return fn(*args, **kwargs)
    finally:
        private.set_function_modes(modes)
        local.listener = found


def _wrap(owner: object, name: str, wrapper: Function) -> None:
    """`wrapper(original)` gives the replacement."""
    setattr(owner, name, wrapper(getattr(owner, name)))


def _custom_function(original: Function) -> object:
    """`Function.apply` is not shown to modes. Callers may hold it by name, so its base class's is wrapped."""
    unbound = inspect.getattr_static(_SingleLevelFunction, "apply")

    def apply(cls: type, /, *args: object, **kwargs: object) -> Argument:
        native = unbound.__get__(None, cls)
        if (
            (mode := listener()) is None
            or cls.__name__.startswith(OURS)
            or OURS in vars(cls)
            or private.in_transform()
        ):
            return native(*args, **kwargs)  # torch.func shows the call to modes itself
        return mode.call_function(native, args, kwargs)

    return classmethod(apply)


_APPLY = vars(Custom)["apply"]
APPLY_IS_NATIVE = not isinstance(_APPLY, classmethod)
"""Whether `apply` is written in C. It then asks no base class, and one that is held by name goes unseen.

`Function.apply` itself is wrapped instead, and only during calls, since Dynamo would not recognise a held one
beside the wrapper."""
_WRAPPED_APPLY = _custom_function(_APPLY)


def wrap_native_apply(*, wrapped: bool) -> None:
    Custom.apply = _WRAPPED_APPLY if wrapped else _APPLY  # type: ignore[method-assign, assignment]


def _reentrant_checkpoint(original: Function) -> object:
    """Wrap the reentrant checkpoint, which refuses `autograd.grad`."""
    unbound = inspect.getattr_static(torch.utils.checkpoint.CheckpointFunction, "apply")

    def apply(cls: type, function: Function, preserve_rng_state: bool, *args: object) -> Argument:
        if (mode := listener()) is None:
            return unbound.__get__(None, cls)(function, preserve_rng_state, *args)
        return mode.checkpointed(function)(*args)

    return classmethod(apply)


_HAS_CHECKPOINT_IMPL = hasattr(torch.utils.checkpoint, "_checkpoint_impl")


def _checkpoint(original: Function) -> Function:
    """The other sort would keep what it computes again, for the second derivative."""
    options = {*inspect.signature(torch.utils.checkpoint.checkpoint).parameters, "preserve_rng_state"}

    def checkpoint(*args: Argument, **kwargs: Argument) -> Argument:
        if (mode := listener()) is None or not args or kwargs.get("use_reentrant") is not False:
            return original(*args, **kwargs)
        if mode.leaves_checkpoints_to_torch():
            return unheard(original, *args, **kwargs)
        if _HAS_CHECKPOINT_IMPL:  # which takes the block's arguments as a tuple and a dict
            return mode.checkpointed(args[0])(*args[1], **args[2])
        given = {name: value for name, value in kwargs.items() if name not in options}
        return mode.checkpointed(args[0])(*args[1:], **given)

    return checkpoint


def _backward_pass(original: Function) -> Function:
    """What both `autograd.grad` and `backward()` call, even where the critic holds those by name."""

    @functools.wraps(original)
    @private.hidden_from_dynamo
    def run(starts: Arguments, *args: Argument, **kwargs: Argument) -> Argument:
        if local.listener is None or (mode := listener()) is None:
            for reference in _losses.valuerefs():  # a copy, which other threads cannot change
                if (loss := reference()) and loss.thread != threading.get_ident():
                    loss.before_unseen([*starts, *args[3]], "on another thread", "Take it on the calling one")
            return original(starts, *args, **kwargs)
        cotangents, _, records, ends = args[:4]
        records = records and not any(private.is_batched_cotangent(g) for g in cotangents if g is not None)
        backward = functools.partial(original, starts, *args, **kwargs)
        return mode.differentiate(backward, starts, ends, records=records)

    return run


def _forward_mode(original: Function) -> Function:
    """Many ops have none, and the gradient of a norm's is silently wrong."""

    @functools.wraps(original)
    def enter() -> Argument:
        if (mode := listener()) is not None:
            mode.needs_to_replace()
        return original()

    return enter


def _script(original: Function) -> Function:
    """For a `LossListener`, a script that takes a gradient runs as the Python that it was made from."""

    @functools.wraps(original)
    @private.hidden_from_dynamo
    def call(script: Argument, /, *args: Argument, **kwargs: Argument) -> Argument:
        for mode in private.function_modes() if local.listener is not None else ():
            if isinstance(mode, LossListener) and script.inlined_graph.findNode("aten::grad"):
                if (python := getattr(script, "_torchdynamo_inline", None)) is not None:
                    return python(*args, **kwargs)
                where = "in a TorchScript module, or a script without its source"
                mode.before_unseen(trees.tensors((args, kwargs)), where, "Call that code unscripted")
        return original(script, *args, **kwargs)

    return call


def install() -> None:
    if not APPLY_IS_NATIVE:
        _wrap(_SingleLevelFunction, "apply", _custom_function)
    _wrap(torch.utils.checkpoint.CheckpointFunction, "apply", _reentrant_checkpoint)
    _wrap(torch.autograd, "_engine_run_backward", _backward_pass)
    _wrap(torch.autograd.forward_ad, "enter_dual_level", _forward_mode)
    _wrap(torch._C.ScriptFunction, "__call__", _script)
    _wrap(torch._C.ScriptMethod, "__call__", _script)
    if _HAS_CHECKPOINT_IMPL:
        _wrap(torch.utils.checkpoint, "_checkpoint_impl", _checkpoint)
    else:  # callers hold `checkpoint` by name, but it calls whatever it has cached under this name
        body = vars(torch.utils.checkpoint.checkpoint)["__wrapped__"]
        vars(body).setdefault("__dynamo_disable", torch._disable_dynamo(functools.partial(body)))
        _wrap(body, "__dynamo_disable", _checkpoint)
