"""One forward pass of the critic, or of the user's loss. An ordinary one runs just as torch runs it.

A pass hears from `compat/patches.py` of the few things that no graph shows afterwards: a checkpoint, a custom
Function, a gradient or forward mode inside the critic. Only a pass that `replaces` ops, or that is recording
a checkpoint's block, is also a function mode and sees each op.
"""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor

from purepen._core.errors import UnsupportedCritic
from purepen._core.options import Function
from purepen._torch import graph
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.attempt import Attempt
from purepen._torch.backward import gradient
from purepen._torch.compat import patches, private
from purepen._torch.compat.patches import APPLY_IS_NATIVE
from purepen._torch.distributed.ddp import refuse_sharded_activations
from purepen._torch.forward import ops
from purepen._torch.forward.mode import PassMode
from purepen._torch.functions import checks, intermediates
from purepen._torch.route import Route
from purepen._torch.rules.attention import nodes as attention
from purepen._torch.rules.rule import Gradients
from purepen._torch.traits import Restart


class ForwardPass(PassMode):
    """The critic runs within its `with` block."""

    def __init__(self, attempt: Attempt, route: Route, *, replaces: bool) -> None:
        super().__init__(attempt, route)
        self.replaces = self.is_mode = replaces
        self._is_transformed, self._is_in_function = private.in_transform(), False

    def __enter__(self) -> Self:
        self._outer, patches.local.listener = patches.local.listener, self
        if self.replaces:
            self._below = private.function_modes()
            private.push_function_mode(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        patches.local.listener = self._outer
        if self.replaces:
            private.set_function_modes(self._below)
        elif isinstance(error, torch.OutOfMemoryError) and not self.attempt.traits.replaces:
            raise Restart("replaces")  # attention may have made its whole matrix
        if error is None and self.attempt.checkpoints.were_bypassed():
            raise Restart("keeps_blocks")

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Arguments = (), kwargs: Keywords | None = None
    ) -> Argument:
        kwargs, recorder, result = kwargs or {}, self.recorder, NotImplemented
        if APPLY_IS_NATIVE and not self._is_in_function and private.in_custom_function():
            self._in_unseen_function()
        if func in ops.ASKING:
            return func(*args, **kwargs)
        if self._is_transformed:
            result = ops.beneath_transforms(self, func, args, kwargs)
        if result is NotImplemented and (handler := ops.handler_of(func)):
            if types and (subclass := private.overriding_subclass(types)):
                # What the subclass makes of the op comes back here, as ops on plain tensors.
                result = self.entering(subclass.__torch_function__, func, types, args, kwargs)
            else:
                result = handler(self, func, args, kwargs)
        if result is NotImplemented:
            result = recorder.run([func], args, kwargs) if recorder.is_on else func(*args, **kwargs)
        if getattr(result, "dtype", None) is torch.float16:
            self.seen.float16 = True
        return result

    def returned(self, result: Argument) -> Argument:
        return result

    def needs_to_replace(self) -> None:
        """Start the call again, unless ops are being replaced already."""
        if not self.is_mode:
            raise Restart("replaces")

    # What `patches.py` reports:

    def leaves_checkpoints_to_torch(self) -> bool:
        """torch's own lasts for one derivative, and runs the block again as it is, within the call."""
        return self.route.order == 1 and not self.is_mode and self.attempt.can_rerun_blocks()

    def checkpointed(self, block: Function) -> Function:
        def recorded(*args: Argument, **kwargs: Argument) -> Argument:
            if (span := self.attempt.checkpoints.begin(self.route)) is None:
                return block(*args, **kwargs)
            return patches.unheard(self.attempt.checkpoints.end, span, self.entering(block, *args, **kwargs))

        return recorded

    def differentiate(
        self, backward: Callable[[], Gradients], starts: Arguments, ends: Arguments, *, records: bool
    ) -> Gradients:
        """Run the critic's own `autograd.grad` or `backward()`, with our rules."""
        self.recorder.spoil("takes a gradient in its forward pass")
        if records and not self.route.order:
            raise UnsupportedCritic(
                'backend="jax" and crosscheck follow a forward pass, but critic_fn calls autograd.grad or '
                'backward() with create_graph=True inside it. Use backend="torch".'
            )
        tensors = [end for end in (*starts, *ends) if isinstance(end, Tensor)]
        if not self.attempt.traits.inner_gradient and not all(tensor.requires_grad for tensor in tensors):
            raise Restart("inner_gradient")
        if not records:
            return patches.unheard(backward)
        nodes = graph.nodes_behind(start for start in starts if isinstance(start, Tensor))
        drops_out = any(attention.drops_out(node) for node in nodes if node.name() in attention.KERNELS)
        if self.route.order == 1 and (drops_out or checks.custom_nodes(nodes)):
            raise Restart("inner_gradient")
        if drops_out and not self.attempt.traits.replaces:
            raise Restart("replaces")
        is_pullback = not private.in_transform() and any(map(private.is_wrapped, tensors))
        return (gradient.of_a_pullback if is_pullback else gradient.of_the_critics_own)(backward, nodes)

    def call_function(self, apply: Function, args: Arguments, kwargs: Keywords) -> Argument:
        """An autograd Function's `apply`, which torch shows to no mode."""
        function, order = apply.__self__, self.route.order if torch.is_grad_enabled() else 0  # type: ignore[attr-defined]
        if function.__module__.startswith("torch._higher_order_ops"):
            self.needs_to_replace()
        if order > 1:
            refuse_sharded_activations(function.__name__)
        self.seen.functions.add(function.__name__)
        patches.unheard(ops.note_kernel, self, args, kwargs)
        self._note_call(function, args)
        verdict = patches.unheard(intermediates.verdict_on, function, args) if order > 1 else None
        outer = self._is_in_function
        try:
            self._is_in_function = True
            if self.route.differences and verdict in intermediates.LACKING:
                return self.differenced(function.__name__, apply, args, kwargs)
            if (better := intermediates.twice_differentiable(function, verdict)) is not function:
                apply = better.apply
            if self.recorder.is_on:
                return self.recorder.run([apply], args, kwargs, name=function.__name__)
            return apply(*args, **kwargs)
        finally:
            self._is_in_function = outer

    def _note_call(self, function: type[torch.autograd.Function], args: Arguments) -> None:
        if self.seen.custom_calls is not None:
            copies = private.unseen(private.pytree.tree_map_only, Tensor, graph.fresh, args)
            self.seen.custom_calls.append((function, copies))

    def _in_unseen_function(self) -> None:
        """Check the running Function, on a torch that hides an `apply` which the critic holds by name."""
        self.seen.custom = True
        if self.recorder.is_on:
            self.recorder.spoil("holds a Function's apply by name, which this torch hides")
        calls = self.seen.custom_calls
        call = private.running_function() if self.route.order > 1 or calls is not None else None
        if call and calls is not None and all(function is not call[0] for function, _ in calls):
            self._note_call(*call)
        if call and self.route.order > 1:
            obstacle = "when the critic holds its apply by name, on this torch. Call Function.apply afresh"
            patches.unheard(intermediates.refuse_unless_sound, *call, obstacle)
