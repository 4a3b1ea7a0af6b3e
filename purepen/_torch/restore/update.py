"""From the state that the passes left: `stats.buffers`, and what `backward()` or `update_state` applies."""

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from purepen._core.stats import Update
from purepen._torch import arrays as xp
from purepen._torch.compat import private
from purepen._torch.parameters import named_submodules
from purepen._torch.restore.stashes import name_of, without_graph
from purepen._torch.restore.state import Edit, Special, State, Write


def named_buffers(
    roots: Iterable[tuple[str, nn.Module]], given: Mapping[Tensor, Tensor], state: State
) -> dict[str, Tensor]:
    """Under the names that `load_state_dict` expects. A dict of `params` may have `given` other values."""
    named, assigned = {}, {(id(edit.box), edit.key): edit.new for edit in state.edits}
    for place, root in roots:
        for prefix, module in named_submodules(root):
            for name, own in (table := getattr(module, private.BUFFERS)).items():
                new = assigned.get((id(table), name))
                if not isinstance(new, Tensor) and own is not None:
                    new = given.get(own, own)
                    if new in state.writes:
                        new = state.writes[new].values
                    elif new.numel() < xp.SMALL:
                        new = new.clone()
                if isinstance(new, Tensor):
                    named[place + prefix + name] = new.detach()
    return named


def update_of(state: State, modules: Iterable[nn.Module]) -> Update:
    """It holds the new values, with no graph, and nothing else of the call."""
    if not state:
        return _nothing
    edits = [edit._replace(new=without_graph(edit.new)) for edit in state.edits]
    pending = Pending(list(map(weakref.ref, modules)), edits, [], dict(state.flags))
    # A later pass shows in a version or an edit, unless it writes only through `.data`.
    shows = edits or any(write.is_counted for write in state.writes.values())
    for target, write in state.writes.items():
        if target.requires_grad and _equal(target, write.values):
            continue  # it only shares its memory with one that was written to
        if not target.is_leaf or hasattr(target, "placements"):
            return refusal("the critic writes to a sharded or a computed weight")
        # Nor does every optimiser's step show.
        by_value = (target.requires_grad or not shows) and not (
            target.is_meta or xp.is_capturing(target.device)
        )
        pending.writes.append(
            (target, write, target.detach().clone() if by_value else private.version(target))
        )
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
    """Each write has the version or the values that it replaces. `modules` serve to name a tensor."""

    modules: list[weakref.ref[nn.Module]]
    edits: list[Edit]
    writes: list[tuple[Tensor, Write, Tensor | int]]
    flags: dict[Tensor, bool]

    def __call__(self, in_backward: bool = False) -> None:
        for held, key in self._overtaken():
            name = name_of(held, key, [m for held_by in self.modules if (m := held_by()) is not None])
            raise ValueError(
                f"The critic's state has moved on since the purepen call: {name} has changed, and the call's "
                "own update would undo that. Nothing was updated. Call backward(), or update_state(total), "
                "before the critic runs again and before the optimiser's step."
            )
        with torch.no_grad():
            for target, (values, is_counted), _ in self.writes:
                if (target.shape, target.dtype, target.device) != (values.shape, values.dtype, values.device):
                    target.data = values.clone()
                else:
                    (target if is_counted else target.data).copy_(values)
        for edit in self.edits:
            if edit.holds(edit.old):
                edit.put(edit.new)
        for parameter, requires_grad in self.flags.items():
            if in_backward and not requires_grad:  # another term's gradient may still be on its way to it
                private.after_backward(functools.partial(parameter.requires_grad_, False))
            else:
                parameter.requires_grad_(requires_grad)
        self.edits, self.writes, self.flags = [], [], {}  # a second call does nothing

    def _overtaken(self) -> Iterator[tuple[object, object]]:
        """A stored activation or weight norm's weight is no state: the later pass's simply stays."""
        for target, _, mark in self.writes:
            if not (_equal(target, mark) if isinstance(mark, Tensor) else mark == private.version(target)):
                yield target, Special.CONTENTS
        for edit in self.edits:
            is_derived = xp.is_trainable(edit.new) and not isinstance(edit.new, nn.Parameter)
            if not (is_derived or edit.holds(edit.old)):
                yield edit.box, edit.key


def _equal(a: Tensor, b: Tensor) -> bool:
    """NaN equals itself."""
    is_alike = (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    return (
        is_alike and not a.is_meta and (torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all()))
    )
