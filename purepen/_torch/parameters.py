"""The tensors behind `critic_fn` and `params`, as one flat list."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from purepen._core.arrays import Structure, Tree
from purepen._core.frameworks import describe, is_array, owner_of
from purepen._core.options import Function
from purepen._torch import arrays
from purepen._torch.attach import owning_memory
from purepen._torch.compat import private
from purepen._torch.compat.private import CHILDREN, PARAMETERS, pytree
from purepen._torch.distributed import sharding

MayShard = Callable[[Sequence[sharding.Unit]], bool]
"""Whether these units can be gathered one at a time, and not all before the call."""


def named_submodules(root: nn.Module) -> list[tuple[str, nn.Module]]:
    """The modules with their prefixes in `state_dict`. `named_modules` takes time quadratic in the depth."""
    named, pending = [], [("", root)]
    while pending:
        prefix, module = pending.pop()
        named.append((prefix, module))
        children = [(f"{prefix}{name}.", c) for name, c in getattr(module, CHILDREN).items() if c is not None]
        pending += reversed(children)
    return named


def submodules(roots: Sequence[nn.Module]) -> list[nn.Module]:
    found = {id(root): root for root in roots}
    modules = list(found.values())
    for module in modules:
        for child in getattr(module, CHILDREN).values():
            if child is not None and id(child) not in found:
                found[id(child)] = child
                modules.append(child)
    return modules


def _own_parameters(
    modules: Sequence[nn.Module], replaced: Sequence[int], *, some_lazy: bool
) -> list[Tensor]:
    """The modules' parameters, each once, less those with the `replaced` ids."""
    found = [tensor for module in modules for tensor in getattr(module, PARAMETERS).values()]
    own = dict(zip(map(id, found), found, strict=True))
    for key in (id(None), *replaced):
        own.pop(key, None)
    return list(itertools.filterfalse(nn.parameter.is_lazy, own.values()) if some_lazy else own.values())


class Parameters:
    """`tensors` holds the arrays in `params`, then the own parameters of the modules in play.

    Attributes:
        may_close_over: Whether the critic is a function, and so may call other modules than these.
        roots: The modules that the caller passed, as `critic_fn` or inside `params`.
        modules: Those and their descendants.
        units: Their FSDP2 units.
        left_sharded: The ids of the parameters of which `tensors` holds only this rank's part.
        originals: Like `tensors`, but with FSDP2's own parameters.
        given: How many of `tensors` come from `params`.
        lazy: Whether a module has yet to create a parameter or buffer.
        replaced: The ids of the module's tensors that a dict of parameters stands in for.
    """

    def __init__(
        self,
        critic_fn: Function,
        params: Tree,
        may_shard: MayShard = lambda units: False,
        *,
        takes_params: bool,
    ) -> None:
        self.critic_fn = critic_fn
        owner = owner_of(critic_fn)
        self.owner = owner if isinstance(owner, nn.Module) else None
        self.takes_params, self.may_close_over = takes_params, not isinstance(critic_fn, nn.Module)
        if not self.takes_params and isinstance(params, Mapping):
            params = dict(params)
        self.structure: Structure = None
        self._leaves: list[Tree] = []
        self._slots: list[int] = []
        self.roots = [] if self.owner is None else [self.owner]
        self._named_tensors: list[Tensor] = []
        if params is not None:
            self._leaves, self.structure = pytree.tree_flatten(params)
            self.roots += [leaf for leaf in self._leaves if isinstance(leaf, nn.Module)]
            self._slots = [slot for slot, leaf in enumerate(self._leaves) if is_array(leaf)]
            self._named_tensors = [] if self.takes_params else self._named(params)
        self.given, self.replaced = len(self._slots), list(map(id, self._named_tensors))

        self.modules = submodules(self.roots)
        self.units, self.lazy = sharding.units_of(self.modules), private.any_lazy(self.modules)
        self.own = _own_parameters(self.modules, self.replaced, some_lazy=self.lazy)
        given = list(map(self._leaves.__getitem__, self._slots))
        first = next(filter(arrays.is_own, given + self.own), None)
        self.device = None if first is None else first.device
        self.originals = [arrays.convert("params", leaf, self.device) for leaf in given] + self.own
        self.tensors, self.left_sharded = self.originals, list[int]()
        if not self.units:
            sharding.refuse_dtensors(self.own)
        else:
            whole = bool(self.replaced) or not may_shard(self.units)
            self.left_sharded = [] if whole else [id(p) for unit in self.units for p in unit.parameters]
            first_own = 0 if self.replaced else self.given  # a dict may hold the module's sharded parameters
            plain = sharding.in_place_of(self.tensors[first_own:], self.units, whole=whole)
            self.tensors = self.tensors[:first_own] + plain

    def _named(self, params: dict[str, Tree]) -> list[Tensor]:
        """The module's tensors that a dict of parameters stands in for."""
        assert self.owner is not None
        known: dict[str, Tensor] = dict(self.owner.named_parameters(remove_duplicate=False))
        known.update(self.owner.named_buffers(remove_duplicate=False))
        for name, value in params.items():
            if name not in known:
                raise ValueError(
                    f"params must name the module's parameters or buffers, such as {list(known)[:3]}; got "
                    f"{name!r}. Start from dict(critic.named_parameters()), or pass None."
                )
            if not is_array(value):
                raise TypeError(f"params[{name!r}] must be a tensor; got {describe(value)}.")
        return [known[name] for name in params]

    @property
    def constants(self) -> list[object]:
        """The leaves of `params` that are not arrays."""
        return [leaf for leaf in self._leaves if not is_array(leaf)]

    def asked_for(self) -> list[bool]:
        """Which of `tensors` have their gradient returned by `value_and_grad`."""
        fixed = {index for index, old in enumerate(self._named_tensors) if not isinstance(old, nn.Parameter)}
        given = [
            arrays.is_inexact(tensor) and index not in fixed
            for index, tensor in enumerate(self.tensors[: self.given])
        ]
        return given + [self.asks_for_modules and tensor.requires_grad for tensor in self.own]

    @property
    def asks_for_modules(self) -> bool:
        """A dict of `params` asks for its own entries alone."""
        return self.takes_params or not self.given

    def names(self) -> list[str]:
        """A name for each of `tensors`, for reports."""
        tree = self._tree(list(self._leaves), ())
        paths = [pytree.keystr(path) for path, _ in pytree.tree_flatten_with_path(tree)[0]]
        given = [f"params{paths[slot]}" for slot in self._slots] if self.takes_params else list(tree or ())
        own = {
            id(tensor): name if len(self.roots) == 1 else f"{index}.{name}"
            for index, root in enumerate(self.roots)
            for name, tensor in root.named_parameters()
        }
        return given + [own[id(tensor)] for tensor in self.own]

    def named_roots(self) -> list[tuple[str, nn.Module]]:
        """The roots, each with its place in `params` if there are several."""
        if len(self.roots) < 2:
            return [("", root) for root in self.roots]
        found = pytree.tree_flatten_with_path(self._tree(list(self._leaves), ()))[0]
        named = [
            (f"params{pytree.keystr(path)}.", leaf) for path, leaf in found if isinstance(leaf, nn.Module)
        ]
        return named if self.owner is None else [("critic_fn.", self.owner), *named]

    def leading(self, tensors: Sequence[Tensor]) -> tuple[object, ...]:
        """What precedes `x` in the critic's call, with `tensors` in place of ours."""
        return (self._tree(list(self._leaves), tensors),) if self.takes_params else ()

    def held(self) -> list[Tensor | None]:
        """The module's own tensor that each of `tensors` stands for, if any."""
        return [*([None] * self.given if self.takes_params else self._named_tensors), *self.own]

    def in_place_of_own(self) -> dict[Tensor, Tensor]:
        """What a dict of `params` gives for each of the module's tensors that it names."""
        return dict(zip(self._named_tensors, self.tensors, strict=False))

    def gradient_tree(self, gradients: Sequence[Tensor | None], batch: tuple[int, ...] = ()) -> Tree:
        """`gradients`, one for each of `tensors`, with the structure of `params`. Constants get zeros."""
        filled = [
            tensor.new_zeros((*batch, *tensor.shape)) if gradient is None and wanted else gradient
            for index, (tensor, gradient) in enumerate(
                zip(self.tensors, owning_memory(gradients), strict=True)
            )
            for wanted in [index < self.given or tensor.requires_grad]
        ]
        own = dict(zip(self.own, filled[self.given :], strict=True))

        def by_name(module: nn.Module) -> dict[str, Tensor | None]:
            return {
                name: own[tensor] for name, tensor in module.named_parameters() if own.get(tensor) is not None
            }

        if self.owner is not None and self.structure is None:
            return by_name(self.owner)
        leaves = [by_name(leaf) if isinstance(leaf, nn.Module) else None for leaf in self._leaves]
        return self._tree(leaves, filled)

    def _tree(self, leaves: list[Tree], tensors: Sequence[Tensor | None]) -> Tree:
        for slot, tensor in zip(self._slots, tensors, strict=False):
            leaves[slot] = tensor
        return None if self.structure is None else pytree.tree_unflatten(leaves, self.structure)

    def check_against(self, name: str, data: Tensor, *, any_dtype: bool = False) -> None:
        """Refuse data that is plainly not meant for these parameters."""
        if self.tensors and self.tensors[0].dtype == data.dtype and self.tensors[0].device == data.device:
            return
        if not (floats := [tensor for tensor in self.tensors if tensor.is_floating_point()]):
            return
        if all(tensor.device != data.device for tensor in floats if tensor.ndim) and floats[0].ndim:
            raise ValueError(
                f"{name} must be on the device of the critic's parameters, {floats[0].device}; got "
                f"{data.device}. Move one to the other."
            )
        # Half precision is left to the critic, which may well cast its input.
        differs = all(tensor.dtype != data.dtype for tensor in floats)
        if differs and not any_dtype and torch.float64 in (data.dtype, floats[0].dtype):
            raise dtype_mismatch(name, data, floats[0])


def dtype_mismatch(name: str, data: Tensor, parameter: Tensor) -> TypeError:
    return TypeError(
        f"{name} must have the dtype of the critic's parameters, {parameter.dtype}; got {data.dtype}. "
        "Cast one to the other's, or use autocast for mixed precision."
    )
