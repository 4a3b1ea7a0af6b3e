"""What FSDP2 knows of a module, and how it and DDP prepare a forward pass's inputs. None of it is public."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from purepen._core.arrays import Tree

# Later versions have renamed these, and some builds of torch have no `distributed`.
all_gather: Any = getattr(dist, "all_gather_single", getattr(dist, "all_gather_into_tensor", None))
reduce_scatter: Any = getattr(dist, "reduce_scatter_single", getattr(dist, "reduce_scatter_tensor", None))
TO_DTENSOR = "_FromTorchTensor"
"""The autograd Function of `DTensor.from_local`."""
_OF_THE_REDUCTION = (
    "_all_reduce_hook",
    "_all_reduce_comm",
    "_reduce_scatter_comm",
    "_prepare_reduce_scatter_inputs",
)


class Group:
    """The parameters of one `fully_shard` call, and its settings."""

    def __init__(self, module: Any, group: Any) -> None:
        self._module, self._group, self._state = module, group, module._get_fsdp_state()
        self.modules: Sequence[torch.nn.Module] = group.modules
        self.parameters = [parameter.sharded_param for parameter in group.fsdp_params]
        # A torch whose groups have no policy of their own reduces in full precision by default.
        shared = getattr(group, "mp_policy", None)
        self._policies = {id(own.sharded_param): own.mp_policy for own in group.fsdp_params}
        self.reduce_dtype = self._state._mp_policy.reduce_dtype or (shared and shared.param_dtype)
        self.offloads = "CPU" in type(group.offload_policy).__name__

    def param_dtype(self, parameter: Tensor) -> torch.dtype | None:
        """What it is cast to for a pass."""
        return self._policies[id(parameter)].param_dtype

    @property
    def syncs(self) -> bool:
        """What `set_requires_gradient_sync` was last given."""
        return self._group.reduce_grads

    @property
    def has_more_to_reduce(self) -> bool:
        """Whether its next reduction runs the user's code, or takes in a gradient that skipped a part."""
        parts = [getattr(self._group, name, None) for name in _OF_THE_REDUCTION]
        is_custom = any(part is not None and not is_its_own(part) for part in parts)
        return is_custom or self._group._partial_reduce_output is not None

    @property
    def only_averages(self) -> bool:
        """Whether a backward pass would average its gradient over all ranks, and do nothing else."""
        return self.syncs and self._group.all_reduce_grads and not self.has_more_to_reduce

    @property
    def divide_factor(self) -> float | None:
        old = getattr(self._group, "reduce_scatter_divide_factor", None)
        return getattr(self._group, "gradient_divide_factor", old)

    def all_gather(self, every: Tensor, mine: Tensor, ranks: Any) -> None:
        """Fill `every` with each rank's `mine`, by what `set_custom_all_gather` was given, if anything."""
        if (custom := getattr(self._group, "_all_gather_comm", None)) is None or is_its_own(custom):
            all_gather(every, mine, group=ranks)
            return
        buffer = custom.allocate(every.shape, dtype=every.dtype, device=every.device)
        own = buffer.chunk(ranks.size())[ranks.rank()].copy_(mine)
        custom(output_tensor=buffer, input_tensor=own, group=ranks, async_op=False)
        every.copy_(buffer)

    def prepare_to_hold(self) -> None:
        """Do what a first forward pass would: find the root, and make the parameters' whole twins."""
        self._state._lazy_init()
        if not all(hasattr(parameter, "_unsharded_param") for parameter in self._group.fsdp_params):
            self._module.unshard()
            self._module.reshard()

    def hold(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        """Add whole gradients to those that FSDP2 will reduce at its next synchronised backward pass."""
        twins = {id(own.sharded_param): own._unsharded_param for own in self._group.fsdp_params}
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                twin = twins[id(parameter)]
                gradient = gradient.detach().to(getattr(twin, "grad_dtype", None) or twin.dtype, copy=True)
                twin.grad = gradient if twin.grad is None else twin.grad.add_(gradient)
        self._group._post_backward_pending = True
        self._finish_after_backward()

    def flush_after_backward(self) -> None:
        """Have what it holds reduced when the running backward pass ends, even one that passes it by."""
        twins = [own for own in self._group.fsdp_params if hasattr(own, "_unsharded_param")]
        held = (g for own in twins for g in (own.unsharded_accumulated_grad, own._unsharded_param.grad))
        if self.syncs and any(gradient is not None for gradient in held):
            self._finish_after_backward()

    def _finish_after_backward(self) -> None:
        self._state._state_ctx.all_states[0]._register_root_post_backward_final_callback()


def groups(modules: Sequence[Any]) -> list[Group]:
    """The groups of these `fully_shard` modules, each once. The modules are resharded."""
    found = {}
    for module in modules:
        module.reshard()
        state = module._get_fsdp_state()
        own = getattr(state, "_fsdp_param_groups", None)
        for group in [state._fsdp_param_group] if own is None else own:
            if group and id(group) not in found:
                for parameter in group.fsdp_params:  # the module's may have been replaced, as by a load
                    parameter.reset_sharded_param()
                found[id(group)] = Group(module, group)
    return list(found.values())


def casts(module: Any) -> tuple[torch.dtype | None, torch.dtype | None]:
    """What a `fully_shard` module casts its inputs to, and its outputs."""
    policy = module._get_fsdp_state()._mp_policy
    return policy.param_dtype if policy.cast_forward_inputs else None, policy.output_dtype


def input_device(module: Any) -> torch.device | None:
    """The device to which the outermost `fully_shard` module moves its inputs."""
    device = module._get_fsdp_state()._device
    return None if device.type == "cpu" else device


def moved(args: Sequence[Tree], kwargs: dict[str, Tree], device: torch.device | None) -> Tree:
    """A forward pass's `args` and `kwargs` on the device, as DDP and FSDP2 move them."""
    if device is None or not (args or kwargs):
        return args, kwargs
    (args,), (kwargs,) = sys.modules["torch.distributed.utils"]._to_kwargs(args, kwargs, device, False)
    return args, kwargs


def each_tensor(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """`tree` with `function` applied to the tensors that FSDP2 finds in it, as in a dataclass."""
    return sys.modules["torch.distributed.utils"]._apply_to_tensors(function, tree)


def is_its_own(code: object) -> bool:
    """Whether a hook, function or collective is FSDP2's, and not the user's."""
    return (getattr(getattr(code, "func", code), "__module__", None) or "").startswith(
        "torch.distributed.fsdp"
    )


def local(parameter: Any) -> Tensor:
    return parameter.to_local()


def sharded_like(part: Tensor, parameter: Any) -> Tensor:
    return sys.modules["torch.distributed.tensor"].DTensor.from_local(
        part,
        parameter.device_mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )
