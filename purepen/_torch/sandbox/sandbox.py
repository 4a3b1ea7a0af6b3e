"""Run the user's code so that nothing of the caller's changes.

The modules run as they are, with their own parameters. What differs is decided for each op, on this thread
alone: `mode.py` sees the op, `tensors.py` chooses its operands, and `modules.py` undoes assignments.
"""

from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from torch import Tensor

from purepen._core.arrays import Tree
from purepen._core.options import Function
from purepen._torch import arrays as xp
from purepen._torch.compat import patches, private
from purepen._torch.parameters import Parameters
from purepen._torch.sandbox.draws import Transcript
from purepen._torch.sandbox.generators import Generators
from purepen._torch.sandbox.leaves import Leaves
from purepen._torch.sandbox.mode import Rules
from purepen._torch.sandbox.modules import Modules
from purepen._torch.sandbox.passes import Pass
from purepen._torch.sandbox.restart import Need
from purepen._torch.sandbox.seen import Seen
from purepen._torch.sandbox.state import State
from purepen._torch.settings import NO_CHANGE, ensuring

T = TypeVar("T")

patches.install()


class Sandbox:
    """The critic, with `tensors` in place of `parameters.tensors`.

    Attributes:
        leaves: Where the call's graph ends. None inside the caller's `torch.func` transform.
        rules: Those of a pass that is differentiated twice.
        leading: What precedes `x` in the critic's call.
        thawed: Frozen parameters that the critic unfreezes. They require a gradient during the call.
        shards: This rank's part of each parameter that stays sharded, by that parameter's id.
    """

    def __init__(
        self,
        parameters: Parameters,
        generators: Generators,
        needs: Collection[Need],
        thawed: Sequence[Tensor] = (),
        *,
        initialising: bool = False,
    ) -> None:
        self.parameters, self.generators, self.needs, self.rules = parameters, generators, needs, Rules(0)
        self.seen, self.modules = Seen(float16=Need.FLOAT16 in needs), Modules(initialising=initialising)
        self.modules.add(parameters.modules, parameters.overrides)
        self.tensors: Sequence[Tensor] = parameters.tensors
        self.leaves: Leaves | None = None
        self.leading: tuple[object, ...] = ()
        self.stand_ins: dict[int, Tensor] = {}
        self.shards: dict[int, Tensor] = {}
        self.guarded: list[Tensor] = []
        self.thawed = thawed

    def bound(self, tensors: Sequence[Tensor], leaves: Leaves | None, rules: Rules) -> "Sandbox":
        """It shares all that this one has learnt, and will learn."""
        bound = object.__new__(Sandbox)
        vars(bound).update(vars(self))
        bound.tensors, bound.leaves, bound.rules = tensors, leaves, rules
        bound.leading, bound.stand_ins = self.parameters.bind(tensors)
        bound.shards = {number: bound.stand_ins.pop(number) for number in self.parameters.left_sharded}
        bound.guarded = self.parameters.held(tensors)
        bound.stand_in_for_buffers(self.modules.buffers)
        return bound

    def stand_in(self, tensor: Tensor) -> Tensor:
        """For a tensor from before the call. Most are their own."""
        if self.leaves is not None and id(tensor) not in self.stand_ins:
            leaves = self.leaves
            found = leaves.meet(tensor, set()) if tensor.requires_grad else leaves.add(tensor, wanted=False)
            self.stand_ins[id(tensor)] = found
        return self.stand_ins.get(id(tensor), tensor)

    def stand_in_for_buffers(self, buffers: Sequence[Tensor]) -> None:
        # A copy that was made inside torch.func would pass for a parameter.
        with private.unobserved() if private.in_transform() else NO_CHANGE:
            for buffer in buffers:
                if not buffer.requires_grad:
                    self.stand_in(buffer)

    def run(
        self,
        fn: Callable[..., T],
        state: State,
        data: Tree,
        *arguments: Tree,
        order: int,
        finds_modules: bool = False,
        transcripts: list[Transcript] | None = None,
    ) -> T:
        """`fn(data, *arguments)`, as a pass to be differentiated `order` times. It updates `state`.

        With `finds_modules`, those that it calls are left unchanged too, and not only those already known.
        """
        rules, needs = self.rules, self.needs
        differences = rules.differences and order == 2
        if Need.THIRD_DERIVATIVE in needs or not rules.fast:
            order = 3
        recomputes = rules.recomputes and not (Need.WHOLE_GRAPH in needs or Need.PARAMETER_COPIES in needs)
        order = rules.order and (1 if differences else order)
        this = Pass(self, state, rules._replace(order=order, differences=differences, recomputes=recomputes))
        if transcripts is not None:
            this.transcript = Transcript(xp.flatten(data)[0])
            transcripts.append(this.transcript)
        return ensuring(lambda: this.run(fn, data, arguments, finds_modules=finds_modules), this.close)

    def watched(self, function: Function, state: State, *, guards_scores: bool) -> Function:
        """A loss of the user's. It sees the critic in `state`, and adds to that what it changes."""

        def own(tensor: Tensor) -> Tensor:
            """A leaf would pass for a closed-over tensor, and a small one is cheap to guard from writes."""
            return (
                tensor.clone() if tensor.is_leaf or (guards_scores and tensor.numel() < xp.SMALL) else tensor
            )

        def in_sandbox(*given: Tree) -> Tree:
            return self.run(lambda given: function(*given), state, xp.tree_map(own, given), order=1)

        return in_sandbox
