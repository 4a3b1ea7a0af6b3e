"""From the state that the passes left: `stats.buffers`, and what `backward()` or `update_state` applies."""

import dataclasses
import functools
import weakref
from collections.abc import Iterator
from operator import is_

import torch
from torch import Tensor, nn

from purepen._core.arrays import Tree
from purepen._core.stats import Update
from purepen._torch import arrays as xp
from purepen._torch.compat import private
from purepen._torch.parameters import named_submodules
from purepen._torch.sandbox.sandbox import Sandbox
from purepen._torch.sandbox.stashes import without_graph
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
    if not state:
        return _nothing
    pending, parameters = Pending(list(map(weakref.ref, sandbox.modules.all.values()))), sandbox.parameters
    for (module, name), new in state.assigned.items():
        if not all(map(is_, new, old := Attribute.of(module, name))):
            pending.assignments.append((module, name, Attribute._make(map(without_graph, new)), old))
    pending.refills.extend((box, without_graph(new), box.copy()) for box, new in state.filled.values())
    pending.flags.extend(state.flags.values())

    # A later pass shows in a version or an assignment, unless it writes only through `.data`.
    shows = pending.assignments or any(write.is_counted for write in state.written.values())
    owners = dict(zip(map(id, sandbox.guarded), parameters.originals, strict=True)) if state.written else {}
    for write in state.written.values():
        target, values = owners.get(id(write.target), write.target), write.values.detach()
        if target.requires_grad and _equal(sandbox.stand_ins.get(id(write.target), target), values):
            continue  # where one parameter is written to, all are copied
        if not target.is_leaf or hasattr(target, "placements"):
            return refusal("the critic writes to a sharded or a computed weight")
        # Nor does every optimiser's step show.
        by_value = (target.requires_grad or not shows) and not (
            target.is_meta or xp.is_capturing(target.device)
        )
        mark = target.detach().clone() if by_value else private.version(target)
        pending.writes.append((Write(target, values, write.is_counted), mark))
    return pending


def refusal(reason: str) -> Update:
    def refuse(in_backward: bool = False) -> None:
        raise ValueError(
            f"purepen cannot give the critic its new state, since {reason}. Compute the loss from the "
            "critic's own forward passes and add penalty() to it; or, inside a transform, load stats.buffers."
        )

    return refuse


def _nothing(in_backward: bool = False) -> None:
    """The update of a critic with no state."""


@dataclasses.dataclass
class Pending:
    """Each change, with a mark of what it replaces. `modules` serve to name a tensor."""

    modules: list[weakref.ref[nn.Module]]
    writes: list[tuple[Write, Tensor | int]] = dataclasses.field(default_factory=list)
    assignments: list[tuple[nn.Module, str, Attribute, Attribute]] = dataclasses.field(default_factory=list)
    refills: list[tuple[Tree, Tree, Tree]] = dataclasses.field(default_factory=list)
    flags: list[tuple[Tensor, bool]] = dataclasses.field(default_factory=list)

    def __call__(self, in_backward: bool = False) -> None:
        if (name := next(self._overtaken(), None)) is not None:
            raise ValueError(
                f"The critic's state has moved on since the purepen call: {name} has changed, and the call's "
                "own update would undo that. Nothing was updated. Call backward(), or update_state(total), "
                "before the critic runs again and before the optimiser's step."
            )
        with torch.no_grad():
            for (target, values, is_counted), _ in self.writes:
                if (target.shape, target.dtype, target.device) != (values.shape, values.dtype, values.device):
                    target.data = values.clone()
                else:
                    (target if is_counted else target.data).copy_(values)
        for box, contents, _ in self.refills:
            refill(box, contents)
        for module, name, new, old in self.assignments:
            if _is_current(module, name, old):
                new.put(module, name)
        for parameter, requires_grad in self.flags:
            if in_backward and not requires_grad:  # another term's gradient may still be on its way to it
                private.after_backward(functools.partial(parameter.requires_grad_, False))
            else:
                parameter.requires_grad_(requires_grad)
        self.writes, self.assignments, self.refills, self.flags = [], [], [], []  # a second call does nothing

    def _overtaken(self) -> Iterator[str]:
        """A stored activation or weight norm's weight is no state: the later pass's simply stays."""
        for (target, *_), mark in self.writes:
            if not (_equal(target, mark) if isinstance(mark, Tensor) else mark == private.version(target)):
                yield self._name(target)
        for module, name, new, old in self.assignments:
            if not _is_current(module, name, old) and not xp.is_trainable(new.plain):
                yield f"{type(module).__name__}.{name}"
        yield from (self._name(box) for box, _, old in self.refills if not has_contents(box, old))

    def _name(self, held: object) -> str:
        for module in filter(lambda module: module is not None, (reference() for reference in self.modules)):
            own = vars(module)
            for name, value in (own | own.get(private.BUFFERS, {}) | own.get(private.PARAMETERS, {})).items():
                if value is held:
                    return f"{type(module).__name__}.{name}"
        return f"a {type(held).__name__} in params"


def _is_current(module: nn.Module, name: str, attribute: Attribute) -> bool:
    return all(map(is_, Attribute.of(module, name), attribute))


def _equal(a: Tensor, b: Tensor) -> bool:
    """NaN equals itself."""
    is_alike = (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    return is_alike and (torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all()))
