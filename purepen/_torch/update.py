"""From the state that a call's passes left: `stats.buffers`, and what `update_state` does."""

import dataclasses
from operator import is_

import torch
from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.stats import Update
from purepen._torch import arrays as xp
from purepen._torch.compat import private
from purepen._torch.compat.private import pytree
from purepen._torch.parameters import named_submodules
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.state import Absent, Attribute, State, Write, has_contents, refill


def named_buffers(sandbox: Sandbox, state: State) -> dict[str, Tensor]:
    """Under the names that `load_state_dict` expects; of several modules, after each one's place."""
    if not (sandbox.modules.buffers or state.assigned):
        return {}
    named = {}
    for place, root in sandbox.parameters.named_roots():
        for prefix, module in named_submodules(root):
            for name, own in getattr(module, private.BUFFERS).items():
                new = state.assigned.get((module, name))
                if (
                    held := own if new is None or new.buffer in (None, Absent.ABSENT) else new.buffer
                ) is None:
                    continue
                if id(held) in state.written:
                    tensor = state.written[id(held)].values
                else:
                    tensor = sandbox.stand_ins.get(id(held), held)
                    tensor = tensor.clone() if held is own and tensor.numel() < xp.SMALL else tensor
                named[place + prefix + name] = tensor.detach()
    return named


def update_of(sandbox: Sandbox, state: State) -> Update:
    """It holds the new values, with no graph, and nothing else of the call."""
    if state.fault:
        return refusal(state.fault)
    pending = Pending([], [], [])
    if not state:
        return pending
    parameters = sandbox.parameters
    owners = dict(zip(map(id, sandbox.guarded), parameters.originals, strict=True)) if state.written else {}
    for write in state.written.values():
        target, values = owners.get(id(write.target), write.target), write.values.detach()
        if target.requires_grad and _equal(sandbox.stand_ins.get(id(write.target), target), values):
            continue  # where one parameter is written to, all are copied
        if not target.is_leaf or hasattr(target, "placements"):
            return refusal("the critic writes to a sharded or a computed weight")
        pending.writes.append((Write(target, values, write.is_counted), _mark(target)))
    for (module, name), new in state.assigned.items():
        if not all(map(is_, new, old := Attribute.of(module, name))):
            pending.assignments.append((module, name, Attribute._make(map(_without_graph, new)), old))
    pending.refills.extend((box, _without_graph(new), box.copy()) for box, new in state.filled.values())
    return pending


def refusal(reason: str) -> Update:
    def refuse() -> None:
        raise ValueError(
            f"update_state cannot give the critic its new state, since {reason}. Load stats.buffers, or run "
            "the critic on real and fake under no_grad."
        )

    return refuse


@dataclasses.dataclass
class Pending:
    """Each change, with a mark of what it replaces."""

    writes: list[tuple[Write, Tensor | int]]
    assignments: list[tuple[torch.nn.Module, str, Attribute, Attribute]]
    refills: list[tuple[Tree, Tree, Tree]]

    def __call__(self) -> None:
        self._refuse_if_overtaken()
        with torch.no_grad():
            for (target, values, is_counted), _ in self.writes:
                if (target.shape, target.dtype, target.device) != (values.shape, values.dtype, values.device):
                    target.data = values.clone()
                else:
                    (target if is_counted else target.data).copy_(values)
        for box, contents, _ in self.refills:
            refill(box, contents)
        for module, name, new, _ in self.assignments:
            new.put(module, name)
        self.writes, self.assignments, self.refills = [], [], []  # so that a second call undoes nothing

    def _refuse_if_overtaken(self) -> None:
        for (target, *_), mark in self.writes:
            if isinstance(mark, Tensor) and not _equal(target, mark):
                raise ValueError(
                    f"The critic's forward pass writes to a parameter of shape {tuple(target.shape)}, which "
                    "has changed since critic_loss, and update_state would undo that. Nothing was updated. "
                    "Call it before the optimiser's step."
                )
        is_current = (
            all(isinstance(mark, Tensor) or mark == private.version(w.target) for w, mark in self.writes)
            and all(
                all(map(is_, Attribute.of(module, name), old)) for module, name, _, old in self.assignments
            )
            and all(has_contents(box, old) for box, _, old in self.refills)
        )
        if not is_current:
            raise ValueError(
                "The critic's state has changed since the critic_loss call that gave these stats, and "
                "update_state would undo that. Nothing was updated. Call it before the critic runs again."
            )


def _mark(tensor: Tensor) -> Tensor | int:
    """Not every optimiser's step shows in the version."""
    return tensor.detach().clone() if tensor.requires_grad else private.version(tensor)


def _equal(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and torch.equal(a, b)


def _without_graph(value: Tree) -> Tree:
    """The same object, if it has none."""
    if isinstance(value, Tensor):
        return value if value.is_leaf else value.detach()
    leaves = pytree.tree_leaves(value) if isinstance(value, list | tuple | dict) else ()
    has_graph = any(isinstance(leaf, Tensor) and not leaf.is_leaf for leaf in leaves)
    return pytree.tree_map_only(Tensor, _without_graph, value) if has_graph else value
