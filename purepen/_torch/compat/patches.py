"""The parts of torch that purepen wraps, because no function mode or hook shows them: checkpoints, and
`Function.apply`.

Each wrapper is put in place once and left there, so no interrupt and no second thread can catch it half done.
It calls straight through unless a `Listener` is among its own thread's function modes.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator

import torch
import torch.utils.checkpoint
from torch.autograd import Function as Custom
from torch.overrides import TorchFunctionMode

from purepen._core.options import Function
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.compat import private
from purepen._torch.compat.features import find

OURS = "Purepen"
"""The name of each of our autograd Functions starts so; `torch.func` keeps nothing else of a class."""


class Listener(TorchFunctionMode):
    def call_function(self, apply: Function, args: Arguments, kwargs: Keywords) -> Argument:
        raise NotImplementedError

    def checkpointed(self, block: Function) -> Function:
        """`block`, as that of a checkpoint that can be differentiated twice."""
        raise NotImplementedError


_lock = threading.RLock()
_wrapped: set[tuple[object, str]] = set()


def listener() -> Listener | None:
    """torch takes a mode off while it handles an op, so there is none for what a rule does."""
    if torch.compiler.is_dynamo_compiling() or not private.count_function_modes():  # as Dynamo can trace it
        return None
    return next((mode for mode in reversed(private.function_modes()) if isinstance(mode, Listener)), None)


def _wrap(owner: object, name: str, wrapper: Function) -> None:
    """`wrapper(original)` gives the replacement. A torch that lacks the name is left as it is."""
    if (owner, name) not in _wrapped and hasattr(owner, name):
        with _lock:
            if (owner, name) not in _wrapped:
                setattr(owner, name, wrapper(getattr(owner, name)))
                _wrapped.add((owner, name))


def _custom_function(original: Function) -> object:
    """`Function.apply` is not shown to modes. Callers may hold it by name, so its base class's is wrapped."""
    unbound = inspect.getattr_static(find("autograd.function._SingleLevelFunction", Custom), "apply")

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
"""Then it asks no base class, and one that is held by name goes unseen. `Function.apply` itself is wrapped
instead, and only during calls, since Dynamo would not recognise a held one beside the wrapper."""
_WRAPPED_APPLY = _custom_function(_APPLY)


def wrap_native_apply(*, wrapped: bool) -> None:
    Custom.apply = _WRAPPED_APPLY if wrapped else _APPLY  # type: ignore[method-assign, assignment]


def _reentrant_checkpoint(original: Function) -> object:
    """It refuses `autograd.grad`."""
    unbound = inspect.getattr_static(torch.utils.checkpoint.CheckpointFunction, "apply")

    def apply(cls: type, function: Function, preserve_rng_state: bool, *args: object) -> Argument:
        if (mode := listener()) is None:
            return unbound.__get__(None, cls)(function, preserve_rng_state, *args)
        return mode.checkpointed(function)(*args)

    return classmethod(apply)


def _checkpoint_steps(original: Function) -> Function:
    """The other sort would run its block again without the rules, and keep it for the second derivative."""

    @functools.wraps(original)
    def steps(*args: object, **kwargs: object) -> Iterator[None]:
        return original(*args, **kwargs) if listener() is None else (None for _ in range(1))

    return steps


def _checkpoint(original: Function) -> Function:
    """Those steps cannot change the block's result, so the block itself is wrapped."""

    def checkpoint(*args: Argument, **kwargs: Argument) -> Argument:
        if (mode := listener()) is not None and args and kwargs.get("use_reentrant") is False:
            args = mode.checkpointed(args[0]), *args[1:]
        return original(*args, **kwargs)

    return checkpoint


def install() -> None:
    if not APPLY_IS_NATIVE:
        _wrap(find("autograd.function._SingleLevelFunction"), "apply", _custom_function)
    _wrap(find("utils.checkpoint.CheckpointFunction"), "apply", _reentrant_checkpoint)
    steps = "_checkpoint_without_reentrant_generator"
    has_impl = find(f"utils.checkpoint.{steps}_impl")
    _wrap(torch.utils.checkpoint, f"{steps}_impl" if has_impl else steps, _checkpoint_steps)
    if find("utils.checkpoint._checkpoint_impl"):
        _wrap(torch.utils.checkpoint, "_checkpoint_impl", _checkpoint)
    elif (body := find("utils.checkpoint.checkpoint.__wrapped__")) and (disable := find("_disable_dynamo")):
        # Callers hold `checkpoint` by name, but it calls whatever it has cached under this name.
        vars(body).setdefault("__dynamo_disable", disable(functools.partial(body)))
        _wrap(body, "__dynamo_disable", _checkpoint)


_compiling = threading.local()


@contextlib.contextmanager
def without_outer_loop_fusion() -> Iterator[None]:
    """Inductor's has no switch, and miscompiles layer norm's second derivative beside a transpose."""
    from torch._inductor.codegen.cpp import CppScheduling

    def unless_ours(original: Function) -> Function:
        return lambda *args: not getattr(_compiling, "ours", False) and original(*args)

    _wrap(CppScheduling, "can_fuse_vertical_outer_loop", unless_ours)
    try:
        _compiling.ours = True
        yield
    finally:
        _compiling.ours = False
