"""The parts of torch that purepen wraps, because no function mode or hook shows them to it.

Each wrapper is put in place once, by the first call that needs it, and left there, so no interrupt and
no second thread can catch it half done. It calls straight through unless its own thread has a listener.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd import Function as Custom

from purepen._core.options import Function
from purepen._torch.arrays import Argument
from purepen._torch.compat import private
from purepen._torch.compat.features import find

OURS = "Purepen"
"""The name of each of our autograd Functions starts so; `torch.func` keeps nothing else of a class."""


class Listener(Protocol):
    def before_assignment(self, module: nn.Module, name: str) -> None: ...

    def hidden_operand(self, tensor: Tensor) -> Tensor:
        """What to use for `tensor` in code that a function mode cannot see."""

    def call_hidden(self, fn: Function, args: Sequence[Argument], kwargs: dict[str, Argument]) -> Argument:
        """Call such code."""

    def checkpointed(self, function: Function) -> Function:
        """`function`, as the block of a checkpoint that can be differentiated twice."""


listeners: dict[int, Listener] = {}
"""By thread. A thread has one while it runs a critic's forward pass."""

_lock = threading.RLock()
_wrapped: set[tuple[object, str]] = set()


def _listener() -> Listener | None:
    if torch.compiler.is_dynamo_compiling() or not listeners:  # in a form that Dynamo can trace
        return None
    return listeners.get(threading.get_ident())


def _wrap(owner: object, name: str, wrapper: Function) -> None:
    """`wrapper(original)` gives the replacement. A torch that lacks the name is left as it is."""
    if (owner, name) not in _wrapped and hasattr(owner, name):
        with _lock:
            if (owner, name) not in _wrapped:
                setattr(owner, name, wrapper(getattr(owner, name)))
                _wrapped.add((owner, name))


def _assignment(original: Function) -> Function:
    """Tells a critic's own assignments to its modules, which are undone, from other threads'."""

    def assign(self: nn.Module, name: str, *args: object, **kwargs: object) -> None:
        if (listener := _listener()) is not None:
            listener.before_assignment(self, name)
        original(self, name, *args, **kwargs)

    assign.__code__ = assign.__code__.replace(co_name=original.__name__)  # Dynamo knows methods by their code
    return functools.wraps(original)(assign)


def _conversion(original: Function) -> Function:
    """`Module.to` and its kin assign to every buffer, without `__setattr__`."""

    @functools.wraps(original)
    def convert(self: nn.Module, *args: object, **kwargs: object) -> nn.Module:
        if (listener := _listener()) is not None:
            for name in getattr(self, private.BUFFERS).keys():  # noqa: SIM118 (TorchScript's is no dict)
                listener.before_assignment(self, name)
        return original(self, *args, **kwargs)

    return convert


def _custom_function(original: Function) -> object:
    """`Function.apply` is not shown to modes. Callers may hold it by name, so its base class's is wrapped."""
    unbound = inspect.getattr_static(find("autograd.function._SingleLevelFunction", Custom), "apply")

    def apply(cls: type, /, *args: object, **kwargs: object) -> Argument:
        native, listener = unbound.__get__(None, cls), _listener()
        if listener is None or cls.__name__.startswith(OURS) or OURS in vars(cls) or private.in_transform():
            return native(*args, **kwargs)  # torch.func shows the call to modes itself
        return listener.call_hidden(native, args, kwargs)

    return classmethod(apply)


_APPLY = vars(Custom)["apply"]
APPLY_IS_NATIVE = not isinstance(_APPLY, classmethod)
"""Then it asks no base class, and one that is held by name goes unseen. `Function.apply` itself is wrapped
instead, and only during passes, since Dynamo would not recognise a held one beside the wrapper."""
_WRAPPED_APPLY = _custom_function(_APPLY)


def set_listener(listener: Listener | None) -> None:
    with _lock:
        if listener is None:
            listeners.pop(threading.get_ident(), None)
        else:
            listeners[threading.get_ident()] = listener
        if APPLY_IS_NATIVE:
            Custom.apply = _WRAPPED_APPLY if listeners else _APPLY  # type: ignore[method-assign, assignment]


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    """In the block, this thread's wrappers call straight through."""
    listener = _listener()
    try:
        set_listener(None)
        yield
    finally:
        set_listener(listener)


def _script(original: Function) -> Function:
    """TorchScript runs in C++. A method runs on a twin of its module."""

    def call(script: Argument, /, *args: object, **kwargs: object) -> Argument:
        if (listener := _listener()) is None:
            return original(script, *args, **kwargs)
        if hasattr(script, "owner"):
            script = private.with_tensors(script.owner, listener.hidden_operand)._get_method(script.name)
            private.forget_optimised_script(script)
        return listener.call_hidden(functools.partial(original, script), args, kwargs)

    return call


def _reentrant_checkpoint(original: Function) -> object:
    """It refuses `autograd.grad`."""
    unbound = inspect.getattr_static(torch.utils.checkpoint.CheckpointFunction, "apply")

    def apply(cls: type, function: Function, preserve_rng_state: bool, *args: object) -> Argument:
        if (listener := _listener()) is None:
            return unbound.__get__(None, cls)(function, preserve_rng_state, *args)
        return listener.checkpointed(function)(*args)

    return classmethod(apply)


def _checkpoint_steps(original: Function) -> Function:
    """The other sort would run its block again outside the sandbox, and keep it for the second derivative."""

    @functools.wraps(original)
    def steps(*args: object, **kwargs: object) -> Iterator[None]:
        return original(*args, **kwargs) if _listener() is None else (None for _ in range(1))

    return steps


def _checkpoint(original: Function) -> Function:
    """Those steps cannot change the block's result, so the block itself is wrapped."""

    def checkpoint(*args: Argument, **kwargs: Argument) -> Argument:
        if (listener := _listener()) is not None and args and kwargs.get("use_reentrant") is False:
            args = listener.checkpointed(args[0]), *args[1:]
        return original(*args, **kwargs)

    return checkpoint


def _compiler(original: Function) -> Function:
    """What `torch.compile` makes has no second derivative. `set_stance` would stop all threads' use of it."""
    return lambda callback: original(callback) if _listener() is None else None


def _frame_count(original: Function) -> Function:
    """`fullgraph=True` raises if it counts no compiled frame. Zero says that an outer call is counting."""
    return lambda count: original(count) if _listener() is None else 0


def _hook_warning(original: Function) -> Function:
    """A compiled module warns of global hooks, such as the one that finds closed-over modules."""
    return lambda: original() and not all(hasattr(hook, OURS) for hook in private.global_hooks())


def install() -> None:
    for name in ("__setattr__", "__delattr__", "register_buffer", "register_parameter", "add_module"):
        _wrap(nn.Module, name, _assignment)
    _wrap(nn.Module, "_apply", _conversion)
    _wrap(find("nn.modules.module"), "_has_any_global_hook", _hook_warning)
    if not APPLY_IS_NATIVE:
        _wrap(find("autograd.function._SingleLevelFunction"), "apply", _custom_function)
    _wrap(find("_C.ScriptFunction"), "__call__", _script)
    _wrap(find("_C.ScriptMethod"), "__call__", _script)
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


def install_for_compiler() -> None:
    """Nothing can have been compiled until Dynamo is loaded, and to load it here would take seconds."""
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is not None:
        _wrap(frames, "_callback_from_stance", _compiler)
        _wrap(frames, "set_fullgraph_compiled_frame_count", _frame_count)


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
