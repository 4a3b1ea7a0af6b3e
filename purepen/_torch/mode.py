"""The function mode under which the critic runs. For most ops it is one look-up, and then the op itself.

The rest have a rule, or must be seen first.
"""

from collections.abc import Sequence
from types import TracebackType
from typing import Self

import torch
from torch import Tensor

from purepen._core.options import Function
from purepen._torch import graph, ops, zeros
from purepen._torch.arrays import Argument, Arguments, Keywords
from purepen._torch.compat import patches, private
from purepen._torch.compat.patches import APPLY_IS_NATIVE
from purepen._torch.functions import intermediates, kernels
from purepen._torch.ops import PLAIN, Op, Surroundings
from purepen._torch.plan import Again, Rules
from purepen._torch.rules.rule import Rule


class Mode(patches.Listener):
    def __init__(self, run: Surroundings, rules: Rules) -> None:
        self.run, self.rules, self.seen, self.recorder = run, rules, run.seen, run.checkpoints.recorder
        self._is_transformed = private.in_transform()
        self._ops, self._is_in_function = ops.known(rules.order), False

    def __enter__(self) -> Self:
        self._below = private.function_modes()
        private.push_function_mode(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        private.set_function_modes(self._below)
        if error is None and self.seen.float16 and self.run.parameters.left_sharded:
            raise Again("float16")  # each rank would scale in its own way

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Arguments = (), kwargs: Keywords | None = None
    ) -> Argument:
        op = self._ops[func]
        if APPLY_IS_NATIVE and not self._is_in_function and private.in_custom_function():
            self._in_unseen_function()
        if op is PLAIN and not (kwargs or self.recorder.is_on or self._is_transformed):
            return func(*args)

        kwargs = kwargs or {}
        if (
            self._is_transformed
            and (found := ops.beneath_transforms(self, func, args, kwargs)) is not NotImplemented
        ):
            return found
        if op.before:
            args, kwargs = op.before(self, func, args, kwargs) or (args, kwargs)

        if op.highest and types and (subclass := private.overriding_subclass(types)):
            # What the subclass makes of the op comes back here, as ops on plain tensors.
            result = self.entering(subclass.__torch_function__, func, types, args, kwargs)
        else:
            rule = self._rule_for(op, args, kwargs) if op.highest else None
            result = self._by_rule(rule, func, args, kwargs) if rule else NotImplemented
        if result is NotImplemented and op.instead:
            result = op.instead(self, func, args, kwargs)
        if result is NotImplemented:
            recorder = self.recorder
            result = recorder.run([func], args, kwargs) if recorder.is_on else func(*args, **kwargs)
        if getattr(result, "dtype", None) is torch.float16:
            self.seen.float16 = True
        return result

    def _rule_for(self, op: Op, args: Arguments, kwargs: Keywords) -> Rule | None:
        rules, is_transformed = self.rules, private.in_transform()
        if private.in_forward_mode():
            rule = op.forward
        elif is_transformed:  # where no one knows how many derivatives are to come
            rule = op.highest
        else:
            # An op on parameters alone lies off the path from the input, and is differentiated only once.
            on_path = _may_be_activation(args) or _may_be_activation([*kwargs.values()])
            rule = op.rule if on_path or private.is_tracing() else op.lowest
            if rule is not op.highest:
                self.seen.only_twice = True
        if rule is None or "out" in kwargs:
            return None
        # `zeros.py` cannot follow a mark through a gradient of the user's own.
        if rule.is_flat and (rules.order > 2 or not rules.drops_zeros):
            return None
        is_wanted = rules.merging or (rule.prunes and rules.prunes)
        return rule if is_wanted or not rule.pays or rule.pays(*args, **kwargs) else None

    def _by_rule(self, rule: Rule, func: Function, args: Arguments, kwargs: Keywords) -> Argument:
        if self.recorder.is_on:
            result = self.recorder.run([rule.replacement, func], args, kwargs)
        else:
            result = rule.replacement(*args, **kwargs)
        if rule.is_flat and isinstance(result, Tensor):
            zeros.mark(self.seen.flat, result)
        return result

    def entering(self, fn: Function, *args: Argument, **kwargs: Argument) -> Argument:
        """Call Python code from within an op, so that the rules apply inside it."""
        below = private.function_modes()
        try:
            private.set_function_modes([*below, self])
            return fn(*args, **kwargs)
        finally:
            private.set_function_modes(below)

    def aside(self, fn: Function, *args: Argument) -> Argument:
        """Call our own code in the middle of the pass, out of this mode's sight."""
        modes = private.function_modes()
        try:
            private.set_function_modes([mode for mode in modes if mode is not self])
            return fn(*args)
        finally:
            private.set_function_modes(modes)

    def returned(self, result: Argument) -> Argument:
        return result

    # What `patches.py` reports:

    def checkpointed(self, block: Function) -> Function:
        def recorded(*args: Argument, **kwargs: Argument) -> Argument:
            span = self.run.checkpoints.begin(self.rules)
            return self.aside(self.run.checkpoints.end, span, block(*args, **kwargs))

        return recorded

    def call_function(self, apply: Function, args: Arguments, kwargs: Keywords) -> Argument:
        """An autograd Function's `apply`, which torch shows to no mode."""
        function, order = apply.__self__, self.rules.order if torch.is_grad_enabled() else 0  # type: ignore[attr-defined]
        self.aside(ops.before_kernel, self, function, args, kwargs)
        self._note_call(function, args)
        verdict = self.aside(intermediates.verdict_on, function, args) if order > 1 else None
        outer = self._is_in_function
        try:
            self._is_in_function = True
            if self.rules.differences and verdict in intermediates.LACKING:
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
        """On a torch that hides an `apply` which the critic holds by name."""
        self.seen.custom = True
        if self.recorder.is_on:
            self.recorder.spoil("holds a Function's apply by name, which this torch hides")
        calls = self.seen.custom_calls
        call = private.running_function() if self.rules.order > 1 or calls is not None else None
        if call and calls is not None and all(function is not call[0] for function, _ in calls):
            self._note_call(*call)
        if call and self.rules.order > 1:
            obstacle = "when the critic holds its apply by name, on this torch. Call Function.apply afresh"
            intermediates.refuse_unless_sound(*call, obstacle)

    def differenced(self, name: str, kernel: Function, args: Arguments, kwargs: Keywords) -> Argument:
        span = self.recorder.open()
        result = self.recorder.run([kernel], args, kwargs, name=name)
        return self.aside(kernels.differenced, self.run.checkpoints, span, name, (args, kwargs), result)


def _may_be_activation(values: Arguments) -> bool:
    for value in values:
        if (
            not value.is_leaf
            if isinstance(value, Tensor)
            else type(value) in (list, tuple) and _may_be_activation(value)
        ):
            return True
    return False
