"""Every private torch name that the backend uses, each with the reason it has no public substitute."""

import contextlib
import functools
import gc
import inspect
import operator
import sys
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import torch
import torch.utils._pytree as pytree  # the registry that torch.func itself uses
import torch.utils.checkpoint
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._functorch.utils import unwrap_dead_wrappers
from torch._ops import HigherOrderOperator  # an op that takes functions, such as flex attention
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode

from purepen._core.options import Function

__all__ = ["HigherOrderOperator", "pytree", "temporarily_clear_interpreter_stack"]

T = TypeVar("T")
Node: TypeAlias = Any
"""A node of an autograd graph."""

# Whether the caller is inside torch.func.
in_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active

# Hooks and patches run under our own function mode, which must not see their bookkeeping.
function_modes_off = torch._C.DisableTorchFunction

# What `no_grad` calls, and so what a function mode sees of it.
set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled

# What autograd calls as it gives a view a new node. It holds the view's lock, so a mode must not look.
reset_hooks = vars(Tensor.__base__)["_backward_hooks"].__set__

# The two ways to set `requires_grad`, as a function mode sees them.
SETTING_FLAG = (Tensor.requires_grad_, vars(Tensor.__base__)["requires_grad"].__set__)

# The node whose backward is running. A hook is not given its node, and would form a cycle by holding it.
running_node: Callable[[], Node] = torch._C._current_autograd_node

# A number for the running backward pass, which no other pass has.
running_pass: Callable[[], int] = torch._C._current_graph_task_id

# Whether a tensor belongs to a torch.func transform.
is_wrapped: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
is_vmapped: Callable[[Tensor], bool] = torch._C._functorch.is_batchedtensor

# Each thread numbers its nodes in order of creation, which tells a call's graph from older ones.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr

# Whether the running backward pass has retain_graph=True.
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph

# TransformerEncoder asks this before it declines its fast path, and vmap cannot answer.
mask_is_left_aligned = torch._nested_tensor_from_mask_left_aligned

# One kernel launch for a whole list of gradients.
multiply_all: Function = torch._foreach_mul

# What tells one storage from another. Asking for `data_ptr` would make a lazy copy take place.
storage_id: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")

# The node at which a leaf's gradient ends.
LeafNode: type = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

# This thread's stack of function modes.
count_function_modes: Callable[[], int] = torch._C._len_torch_function_stack

push_function_mode: Callable[[TorchFunctionMode], None] = torch._C._push_on_torch_function_stack

# It moves an RNN's weights on a GPU, which its forward pass may ask for.
flatten_rnn_weights = torch._cudnn_rnn_flatten_weight

# The ops that torch's public functions end in, which is how a function mode knows them.
weight_norm, pad_sequence = torch._weight_norm, torch._C._nn.pad_sequence
pack_padded_sequence, pad_packed_sequence = torch._pack_padded_sequence, torch._pad_packed_sequence
multi_margin_loss, multilabel_margin_loss = (
    torch._C._nn.multi_margin_loss,
    torch._C._nn.multilabel_margin_loss,
)
soft_margin_loss = torch._C._nn.soft_margin_loss
fake_quantize = torch._fake_quantize_learnable_per_tensor_affine
fake_quantize_per_channel = torch._fake_quantize_learnable_per_channel_affine

# What MultiheadAttention calls for its query, key and value.
IN_PROJECTION = "_in_projection_packed"

# Whether autograd may run a backward pass on an accelerator's own thread.
is_multithreading_enabled: Callable[[], bool] = torch._C._is_multithreading_enabled
set_multithreading_enabled = torch._C._set_multithreading_enabled

# How deep in torch.func the caller is.
count_transforms: Callable[[], int] = torch._C._functorch.get_dynamic_layer_stack_depth


def register_static(cls: type) -> None:
    """Make its instances pytree nodes with no children."""
    if cls not in pytree.SUPPORTED_NODES:
        pytree.register_pytree_node(
            cls, lambda node: ([], node), lambda _, node: node, flatten_with_keys_fn=lambda node: ([], node)
        )


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """A context for bookkeeping within a forward pass: no mode records it and no transform wraps it."""
    with function_modes_off(), torch._C._DisableTorchDispatch(), temporarily_clear_interpreter_stack():
        yield


def with_autograd() -> contextlib.AbstractContextManager[object]:
    """A context with autograd on, inside a custom op, where torch has switched it off."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)


def unseen(fn: Callable[..., T], *args: object) -> T:
    """`fn(*args)`, `unobserved`. This is the quicker, outside `torch.func`."""
    if in_transform():
        with unobserved():
            return fn(*args)
    with function_modes_off(), torch._C._DisableTorchDispatch():
        return fn(*args)


def overriding_subclass(types: Sequence[Any]) -> Any:
    """The first of an op's `types` that has a say in it, if any. A mode is given the others too."""
    for kind in types:
        if kind is not Tensor and kind.__torch_function__ is not torch._C._disabled_torch_function_impl:
            return kind if torch._C._is_torch_function_enabled() else None
    return None


def in_custom_function() -> bool:
    """Whether an `autograd.Function`'s forward may be running: unlike `no_grad`, it stops forward mode."""
    return not torch.is_grad_enabled() and not torch._C._is_fwd_grad_enabled()


def running_function() -> tuple[type[torch.autograd.Function], Sequence[object]] | None:
    """The innermost custom Function whose `forward` or `setup_context` is running, and its arguments."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name in ("forward", "setup_context"):
            names, rest, _, values = inspect.getargvalues(frame)
            given: list[Any] = [*(values.get(name) for name in names), *(values[rest] if rest else ())]
            if given and isinstance(given[0], torch.autograd.function.BackwardCFunction):
                ctx: Any = given[0]
                return ctx._forward_cls, given[1:] if frame.f_code.co_name == "forward" else given[1]
            if given and not isinstance(given[0], torch.nn.Module) and (owner := _function_of(frame.f_code)):
                return owner, given
    return None


@functools.lru_cache(256)
def _function_of(forward: types.CodeType) -> type[torch.autograd.Function] | None:
    """The Function that has this `forward`, which takes no context."""
    classes = [torch.autograd.Function]
    for cls in classes:
        classes += cls.__subclasses__()
    return next((cls for cls in classes if getattr(cls.forward, "__code__", None) is forward), None)


def without_dispatch(function: Function, **names: Function) -> Function:
    """A copy of one of torch's Python functions, which runs its body and does not hand itself to a mode.

    The body finds `names` in place of its module's own.
    """
    asking = dict.fromkeys(("has_torch_function", "has_torch_function_variadic"), lambda *_: False)
    scope = function.__globals__ | asking | names
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def plain(tensor: Tensor) -> Tensor:
    """The tensor without the wrappers of `torch.func`."""
    return torch.func.debug_unwrap(tensor) if is_wrapped(tensor) else tensor


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(view: Tensor) -> Any:
    return view._base


def version(tensor: Tensor) -> int:
    """How often it has been changed in place. An inference tensor cannot be, outside `inference_mode`."""
    tensor = plain(tensor)
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """`version` of each, more quickly."""
    try:
        return list(map(_version, tensors))
    except RuntimeError:  # for an inference tensor
        return list(map(version, tensors))


_data_address = vars(torch._C)["_data_address"]  # unlike `data_ptr`, it makes no lazy copy take place
_version = operator.attrgetter("_version")


def set_versions(tensors: Sequence[Tensor], versions: Sequence[int]) -> None:
    """What `torch.autograd._unsafe_preserve_version_counter` does as it ends."""
    pairs = [pair for pair in zip(tensors, versions, strict=True) if not pair[0].is_inference()]
    torch._C._autograd._unsafe_set_version_counter(tuple(t for t, _ in pairs), tuple(v for _, v in pairs))


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that takes no memory until it or `tensor` is written to, where torch can make one."""
    # A storage that NumPy also points to cannot be resized, and must not move either.
    if _is_ordinary(tensor) and (tensor.is_cpu or tensor.is_cuda) and tensor.untyped_storage().resizable():
        with contextlib.suppress(RuntimeError):  # for shared memory
            return torch._lazy_clone(tensor)
    return tensor.clone()


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and not is_tracing()


def is_still_shared(tensor: Tensor, copy: Tensor) -> bool:
    """Whether neither has been written to since `copy_on_write`."""
    return _is_ordinary(tensor) and _data_address(tensor) == _data_address(copy)


def saved_tensors(node: Node) -> Iterator[tuple[Any, Tensor]]:
    """The tensors that a node keeps for its backward, each with the handle that takes hooks."""
    for name in _saved_names(node.__class__):
        handles = getattr(node, name)
        tensors = getattr(
            node,
            "saved_tensors" if name == "_raw_saved_tensors" and hasattr(node, "saved_tensors") else name[4:],
        )
        pairs = zip(handles, tensors, strict=True) if isinstance(tensors, tuple) else [(handles, tensors)]
        yield from ((handle, tensor) for handle, tensor in pairs if tensor is not None)


@functools.lru_cache(1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


node_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")


def gradients(
    outputs: Sequence[Any], inputs: Sequence[Any], starts: Sequence[Tensor], *, keep: bool, record: bool
) -> list[Tensor | None]:
    """`autograd.grad(allow_unused=True)` without its checks, which are a tenth of a small critic's call.

    Outputs and inputs are tensors or gradient edges.
    """
    arguments = tuple(outputs), tuple(starts), keep, record, tuple(inputs)
    return list(torch.autograd.graph._engine_run_backward(*arguments, True, accumulate_grad=False))


def apply(function: type[torch.autograd.Function], *args: object) -> Any:
    """`function.apply`, less its search for default arguments, which takes longer than a small op."""
    return function.apply(*args) if in_transform() else eager_apply(function)(*unwrap_dead_wrappers(args))


def eager_apply(function: type[torch.autograd.Function]) -> Function:
    """`function.apply` for use outside `torch.func`, with no Python before its `forward`."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def will_run(node: Node) -> bool:
    """Whether the running backward pass needs a gradient for `node`; `needs_input_grad` cannot tell."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf that autograd.grad was asked for
        return True


@functools.cache
def hidden_from_autocast_by_vmap() -> frozenset[str]:
    """The names of the ops on autocast's lists that `vmap` takes apart first."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return frozenset(
        name.removeprefix("aten::").partition(".")[0]
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("FuncTorchBatchedDecomposition")
        if has(name, "AutocastCUDA") or has(name, "AutocastCPU")
    )


def within_grad(fn: Callable[[], Any]) -> Any:
    """Call `fn` as `torch.func.grad` would, but differentiate nothing."""
    level = torch._C._functorch._grad_increment_nesting()
    try:
        return pytree.tree_map_only(Tensor, lambda t: torch._C._functorch._unwrap_for_grad(t, level), fn())
    finally:
        torch._C._functorch._grad_decrement_nesting()


# How the names of the fused attention kernels begin.
FUSED_ATTENTION = tuple(f"_scaled_dot_product_{kernel}" for kernel in ("flash", "efficient", "cudnn"))


def has_fused_attention(*args: Any, **kwargs: Any) -> bool:
    """Whether `scaled_dot_product_attention` would run a kernel that does not keep the whole matrix."""
    try:
        return torch._fused_sdp_choice(*args, **kwargs) > SDPBackend.MATH.value
    except RuntimeError:  # the device has no choice to make, or none of those allowed applies
        return False


def saved(node: Node, name: str) -> tuple[int, ...]:
    """An argument that a native node kept, such as the axes of a sum."""
    value = getattr(node, f"_saved_{name}")
    numbers = value if isinstance(value, tuple) else (value,)
    return tuple(number - 2**64 if number >= 2**63 else number for number in numbers)


def output_shapes(node: Node) -> list[tuple[int, ...]]:
    return [tuple(metadata.shape) for metadata in node._input_metadata]


def saved_unless_packed(node: Node, name: str) -> Tensor | None:
    """What a node saved, if no hook has to unpack it. Torch 2.8 does not tell, so there it is None."""
    saved = getattr(node, f"_raw_saved_{name}")
    return saved.data if _shows_packed and saved.unpack_hook is None else None


def output_rank(node: Node, number: int) -> int:
    """0 if there is no node, or it does not tell."""
    return len(output_shapes(node)[number]) if hasattr(node, "_input_metadata") else 0


def transforms() -> set[str]:
    """The kinds of the running transforms, among "Grad", "Vmap", "Jvp" and "Functionalize"."""
    return {level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()}


def is_of_deeper_transform(tensor: object, depth: int) -> bool:
    """Whether a transform that began at `depth` or beyond made the tensor. It may since have returned."""
    return isinstance(tensor, Tensor) and not -1 <= torch._C._functorch.maybe_get_level(tensor) <= depth


def leave_transform() -> None:
    """End the innermost transform. Torch 2.11's own function for that pops each level twice."""
    kind = torch._C._functorch.peek_interpreter_stack().key().name
    getattr(torch._C._functorch, f"_{kind.lower().removesuffix('tionalize')}_decrement_nesting")()


def is_tracing() -> bool:
    """Whether `make_fx` is recording. The compiler is better served by other spellings than eager is."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def hooks_of(tensor: Tensor) -> dict[int, Function]:
    """The live table of its gradient hooks, if it has one."""
    return tensor._backward_hooks or {}


def have_hooks(tensors: Sequence[Tensor]) -> bool:
    """`autograd.grad` would fire them, and then `backward()` again."""
    return any(map(_hooks, tensors)) or any(map(_retains_grad, tensors))


_hooks, _retains_grad = operator.attrgetter("_backward_hooks"), operator.attrgetter("retains_grad")


# A module's tensors, children and hooks are entries of its __dict__.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
CALL_HOOKS = (*FORWARD_HOOKS, "_backward_pre_hooks", "_backward_hooks")

MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))

# What an RNN notes of its weights, whenever they are other tensors than before.
RNN_CACHES = ("_flat_weights", "_flat_weight_refs")

# What DistributedDataParallel does around its module's forward pass.
DDP_BEFORE, DDP_AFTER = "_pre_forward", "_post_forward"

# How Lightning Fabric hooks its module's outputs, to refuse any backward pass that is not its own.
FABRICS_GUARD = "_register_backward_hook"


def is_lazy(module: torch.nn.Module) -> bool:
    """Whether its next call will change it for good: a lazy module, or an unbuilt Keras layer."""
    own = module.__dict__
    if own.get("_forward_pre_hooks") and any(map(torch.nn.parameter.is_lazy, own[PARAMETERS].values())):
        return True  # as torch_geometric makes them
    return "_initialize_hook" in own or own.get("built") is False


def any_lazy(modules: Sequence[torch.nn.Module]) -> bool:
    """Whether any module `is_lazy`. Such a one has a hook, or is Keras's."""
    for module in modules:
        own = module.__dict__
        if (own.get("_forward_pre_hooks") or "built" in own) and is_lazy(module):
            return True
    return False


def keras_layers(modules: Iterable[Any]) -> list[object]:
    """A Keras model does not hold its layers as children."""
    return [layer for module in modules if "built" in vars(module) for layer in module._flatten_layers()]


def parametrize_cache() -> dict[Any, Any]:
    """The weights that `parametrize.cached()` keeps for later forward passes."""
    return torch.nn.utils.parametrize._cache


def global_hooks() -> list[Function]:
    """The user's hooks that run for every module."""
    if not any(_global_hooks):
        return []
    hooks = [hook for table in _global_hooks for hook in table.values()]
    return [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("purepen.")]


_global_hooks = [getattr(torch.nn.modules.module, f"_global{name}") for name in CALL_HOOKS]


def global_pre_hooks() -> Any:
    """What `register_module_forward_pre_hook` adds to. An interrupt there would lose the hook's handle."""
    return _global_hooks[0]


def hidden_from_dynamo(function: Function) -> Function:
    """Keep Dynamo from compiling the function as a frame of its own, without loading Dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    skipped = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, skipped)
    return function


def stance() -> Any:
    """What `torch.compiler.set_stance` last set. That can only be had by setting another."""
    return sys.modules["torch._dynamo.eval_frame"]._stance


def set_stance(new: Any) -> None:
    sys.modules["torch._dynamo.eval_frame"]._set_stance(new)


@functools.cache
def eager_stance() -> Any:
    return type(stance())("force_eager")


def broadcasts_buffers(wrapper: Any) -> bool:
    """Whether DistributedDataParallel copies one rank's buffers to the others before a forward pass."""
    syncs = getattr(wrapper, "forward_sync_buffers", wrapper.broadcast_buffers)
    return bool(syncs and wrapper.modules_buffers)


def broadcast_buffers(wrapper: Any) -> None:
    """Broadcast DDP's buffers, as a forward pass first would. `announce_to_ddp` makes the next one due."""
    if wrapper.require_forward_param_sync and broadcasts_buffers(wrapper):
        wrapper._sync_buffers()
        wrapper.require_forward_param_sync = False


def is_joining(wrapper: Any) -> bool:
    """Whether DistributedDataParallel has entered `join()`."""
    return wrapper._join_config.enable


def announce_to_ddp(wrapper: Any, value: Tensor) -> Tensor:
    """Do what DistributedDataParallel does around a forward pass, as if that had produced `value`.

    Its forward cannot be used: it would communicate at every pass, and expect gradients from each.
    """
    wrapper.require_forward_param_sync = False  # any broadcast came before the passes
    wrapper._pre_forward(value)
    return wrapper._post_forward(value)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return any(vars(module).get(name) for name in CALL_HOOKS[2:])


def forget_optimised_script(module: Any) -> None:
    """Reset a scripted module, which after a few runs takes derivatives of its own that have no second."""
    for name in module._c._method_names():
        module._c._get_method(name)._debug_flush_compilation_cache()


def function_modes() -> list[TorchFunctionMode]:
    return list(map(torch._C._get_function_stack_at, range(count_function_modes())))


def set_function_modes(modes: list[TorchFunctionMode]) -> None:
    """A `with` block will not do: interrupted while torch has taken its mode off, it takes off another."""
    while count_function_modes():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        push_function_mode(mode)


# The type of each of torch's nodes, by its name.
NODE_TYPES: dict[str, type] = vars(torch._C._functions)

is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled

# Whether it is a cotangent of `is_grads_batched`, which has a `vmap` of its own.
is_batched_cotangent: Callable[[Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor


class _RepeatableHandles(dict[object, object]):
    def __setitem__(self, task: object, handle: object) -> None:
        if handle is not None:
            super().__setitem__(task, handle)


def reading_twice(nodes: Iterable[Node], backward: Callable[[], T]) -> T:
    """Run a pass in which each of `nodes` and its rule both read what the node saved.

    torch's checkpoint would hand that out once. Torch 2.8 shows a checkpoint only by its complaint.
    """
    if _shows_packed:
        saved = [getattr(node, name) for node in nodes for name in _saved_names(node.__class__)]
        packed = [one.data for some in saved for one in (some if type(some) is tuple else [some])]
    else:
        try:
            return backward()
        except torch.utils.checkpoint.CheckpointError:
            packed = gc.get_referrers(_Holder)
    holders: list[Any] = [holder for holder in packed if type(holder) is _Holder]
    try:
        for holder in holders:
            holder.handles = _RepeatableHandles(holder.handles)
        return backward()
    finally:
        for holder in holders:
            holder.handles = dict.fromkeys(holder.handles)


_Holder, _shows_packed = torch.utils.checkpoint._Holder, hasattr(torch._C._autograd.SavedTensor, "data")


def checkpoint_hooks() -> tuple[Function, Function] | None:
    """The hooks by which a checkpoint of torch's takes what the ops save, if they are the innermost."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None


pop_saving_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
push_saving_hooks = torch._C._autograd._push_saved_tensors_default_hooks


convolution_settings = operator.attrgetter(
    *(
        f"_saved_{name}"
        for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
    )
)

EMBEDDINGS = {NODE_TYPES["EmbeddingBackward0"], NODE_TYPES["EmbeddingBagBackward0"]}
has_sparse_gradient: Callable[[Node], bool] = operator.attrgetter("_saved_sparse")


def save_instead(handle: Any, tensor: Tensor, dtype: torch.dtype) -> None:
    """Have a node drop a tensor that it saved, and read this one in its place, cast to `dtype`."""
    with contextlib.suppress(RuntimeError):  # a checkpoint or the user's hooks keep it
        handle.register_hooks(lambda _: tensor, operator.methodcaller("to", dtype))


def output_dtypes(nodes: Iterable[Node]) -> set[torch.dtype]:
    return {metadata.dtype for node in nodes for metadata in node._input_metadata}
