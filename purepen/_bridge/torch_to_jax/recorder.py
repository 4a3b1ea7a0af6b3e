"""The dispatch mode that turns each ATen call on a live tensor into a node of the graph."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from purepen._bridge.torch_to_jax import private, refusals
from purepen._bridge.torch_to_jax.functions import function_scope
from purepen._bridge.torch_to_jax.graph import Value
from purepen._bridge.torch_to_jax.ops import Op, describe
from purepen._bridge.torch_to_jax.private import OpOverload
from purepen._bridge.torch_to_jax.program import TENSOR, Layout
from purepen._bridge.torch_to_jax.tracker import Tracker
from purepen._bridge.torch_to_jax.translations import Translation
from purepen._core.errors import UnsupportedCritic
from purepen._torch.arrays import is_inexact
from purepen._torch.compat.private import function_modes_off

_DETACH = torch.ops.aten.detach.default


def _tensors(items: Iterable[Any]) -> list[Tensor]:
    found = []
    for item in items:
        if isinstance(item, (list, tuple)):
            found += [inner for inner in item if isinstance(inner, Tensor)]
        elif isinstance(item, Tensor):
            found.append(item)
    return found


def _results(returned: Any) -> Sequence[Any]:
    return returned if isinstance(returned, (list, tuple)) else (returned,)


class AtenRecorder(private.TorchDispatchMode):
    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self._tracker = tracker
        self._decomposing = False
        self._uninitialised: set[int] = set()

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        tracker = self._tracker
        with function_modes_off():
            if not self._decomposing:
                tracker.scope = function_scope()
            if func is _DETACH and tracker.scope is None:
                alias = func(*args)
                tracker.made[id(alias)] = alias
                return alias
            return self._run(func, describe(func), args, kwargs or {})

    def check_initialised(self, tensors: Iterable[Tensor]) -> None:
        """Refuses a tensor that a custom Function allocated and no torch op filled: a native kernel did."""
        if any(tensor.numel() and private.storage_key(tensor) in self._uninitialised for tensor in tensors):
            raise UnsupportedCritic(refusals.computed_elsewhere())

    def _run(self, func: OpOverload, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tracker = self._tracker
        operands = _tensors((*args, *kwargs.values()))
        differentiating = tracker.scope is not None or torch.is_grad_enabled()
        live = differentiating and any(map(tracker.is_live, operands))
        written = _tensors([args[at] if at < len(args) else kwargs.get(name) for at, name in op.written])
        if self._uninitialised:
            self._uninitialised.difference_update(map(private.storage_key, written))
            if differentiating and not (op.is_view or op.constant):
                self.check_initialised(operands)

        # An op that changes an operand is traced on a stand-in for what that operand was.
        before = args
        if live and (written or op.reshapes_in_place) and not op.constant:
            changed = {id(tensor) for tensor in written or args[:1]}
            before = [self._stand_in(op, arg) if id(arg) in changed else arg for arg in args]
        for tensor in written:
            tracker.before_write(tensor)
        returned = func(*args, **kwargs)
        results = _results(returned)

        values: dict[int, Value] = {}
        if live and not op.constant and any(map(is_inexact, results)):
            traced = zip(results, self._trace(op, before, kwargs, results), strict=True)
            values = {id(result): value for result, value in traced if is_inexact(result)}
        for tensor in written:
            value = values.pop(id(tensor), None)
            if value is None and live and op.translation is None and is_inexact(tensor):
                value = self._overwritten(op, tensor)
            tracker.after_write(tensor, value)
        for result in results:
            if id(result) in values:
                tracker.bind(result, values[id(result)])
            if isinstance(result, Tensor) and not (written or op.reshapes_in_place):
                tracker.made[id(result)] = result
        if op.special:
            self._note(op, args, results, live)
        return returned

    def _note(self, op: Op, args: Sequence[Any], results: Sequence[Any], live: bool) -> None:
        """The few ops whose results need remembering."""
        tracker = self._tracker
        if op.name == "clone":
            # Below autograd, torch resolves a conjugate view by a clone that does not require grad.
            if live and (args[0].is_conj() or args[0].is_neg()):
                tracker.resolved.add(id(results[0]))
        elif op.name == "_local_scalar_dense":
            if live and tracker.scope is not None:
                raise UnsupportedCritic(refusals.left_torch("item"))
        elif op.name.startswith("unsafe_split"):
            tracker.parts.update((id(part), id(results[0])) for part in results)
        elif op.uninitialised:
            if tracker.scope is not None and not self._decomposing:
                self._uninitialised.add(private.storage_key(results[0]))
        elif live and not op.written:
            tracker.draws.add(id(results[0]))

    def _stand_in(self, op: Op, tensor: Tensor) -> Tensor:
        # Only a decomposition looks at the elements, so the others are spared a copy.
        stand_in = tensor.detach() if op.decomposition is None else tensor.clone()
        self._tracker.pin(stand_in, self._tracker.read(tensor))
        return stand_in

    def _overwritten(self, op: Op, tensor: Tensor) -> Value:
        graph = self._tracker.graph
        if op.constant:
            return graph.capture(tensor.clone())
        return graph.refuse(refusals.untranslated(op.functional))

    def _trace(
        self, op: Op, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Any]
    ) -> list[Value]:
        tracker = self._tracker
        if op.translation is not None:
            rest = [kwargs.get(name, default) for name, default in op.defaults[len(args) :]]
            prepare = op.translation.prepare
            prepared = [*args, *rest] if prepare is None else prepare(*args, *rest)
            if prepared is not None:
                return self._translate(op.key, op.translation, prepared, results)
        if op.name == "as_strided":
            source = tracker.read(args[0])
            return [tracker.overlay(results[0], tracker.constant(results[0]), Layout.of(args[0]), source)]
        values = self._decompose(op, args, kwargs)
        return values or [tracker.graph.refuse(refusals.untranslated(op.functional))] * len(results)

    def _translate(
        self, key: str, translation: Translation, args: list[Any], results: Sequence[Any]
    ) -> list[Value]:
        reads: list[Value] = []
        device = results[0].device if translation.lifts_scalars else None
        frozen = tuple([self._freeze(arg, reads, device) for arg in args])
        if translation.recorded is not None:
            reads.append(self._tracker.constant(results[translation.recorded]))
        specs = tuple([(tuple(r.shape), r.dtype) if is_inexact(r) else None for r in results])
        node = self._tracker.graph.step(key, frozen, reads, specs)
        return [(node, index) for index in range(len(results))]

    def _freeze(self, arg: Any, reads: list[Value], lift_to: torch.device | None) -> Any:
        """Makes an argument hashable, moving its tensors (and its floats, given a device) to `reads`."""
        if arg is None or type(arg) is int:
            return arg
        if isinstance(arg, (list, tuple)):
            return tuple([self._freeze(item, reads, lift_to) for item in arg])
        if isinstance(arg, Tensor):
            reads.append(self._tracker.read(arg))
            return TENSOR
        if isinstance(arg, float) and lift_to is not None:
            reads.append(
                self._tracker.graph.capture(torch.full((), arg, dtype=torch.float64, device=lift_to))
            )
            return TENSOR
        if isinstance(arg, float) and math.isnan(arg):
            return math.nan  # NaNs in a tuple compare equal only if they are one object
        return None if isinstance(arg, torch.Generator) else arg

    def _decompose(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Value] | None:
        """Traces torch's decomposition. The real op's results are kept, as their strides may differ."""
        if op.decomposition is None:
            return None
        tracker = self._tracker
        outer = tracker.scope, self._decomposing
        tracker.scope, self._decomposing = tracker.scope or object(), True
        try:
            with self:
                returned = op.decomposition(*args, **{k: kwargs[k] for k, _ in op.defaults if k in kwargs})
            if returned is NotImplemented:
                return None
            return [tracker.read(result) for result in _results(returned)]
        finally:
            tracker.scope, self._decomposing = outer
