"""Run a jaxpr in torch. A primitive with no translation is left to JAX: nothing differentiates it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import torch
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from torch import Tensor

from purepen._bridge.jax_to_torch import control, marks
from purepen._bridge.jax_to_torch.translations import ONE_SIDED, Out, translation_of
from purepen._bridge.jax_to_torch.values import (
    Value,
    device_of,
    held,
    stays_with_jax,
    to_jax,
    to_torch,
    torch_dtype,
)
from purepen._core.arrays import Tree
from purepen._jax import jaxprs
from purepen._jax.jaxprs import Equation, Variable
from purepen._torch.arrays import Context
from purepen._torch.settings import autocast_off

Watcher = Callable[[Equation, list[Value]], None]


def interpret(
    jaxpr: Jaxpr, inputs: Sequence[Tree], watcher: Watcher | None = None, device: torch.device | None = None
) -> list[jax.Array]:
    """Evaluate the jaxpr in torch, on the inputs' device or on `device`.

    `watcher` sees each call of a `custom_jvp` or `custom_vjp` function that is differentiated.
    """
    device = device or device_of(inputs)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),  # JAX's settings are this thread's
        autocast_off(device),
        jax.enable_x64(True),
    ):
        results = _Interpreter(device, watcher).run(jaxpr, list(inputs))
        return [to_jax(value, variable.aval) for value, variable in zip(results, jaxpr.outvars, strict=True)]


@dataclasses.dataclass(frozen=True)
class _Interpreter:
    """`depth` counts the open `marks.TRACK`s. `in_rule` holds inside a custom rule's primal function."""

    device: torch.device
    watcher: Watcher | None
    depth: int = 0
    in_rule: bool = False

    def run(self, closed: ClosedJaxpr | Jaxpr, inputs: list[Value]) -> list[Value]:
        jaxpr = jaxprs.plain(closed)
        known: dict[Variable, Value] = {}
        last_use: dict[int, Equation] = {
            id(variable): equation for equation in jaxpr.eqns for variable in equation.invars
        }
        last_use |= dict.fromkeys(map(id, jaxpr.outvars))

        def write(variables: Sequence[Variable], values: Sequence[Value]) -> None:
            for variable, value in zip(variables, values, strict=True):
                if id(variable) in last_use:
                    known[variable] = held(value, variable.aval, self.device)

        def read(variable: Variable) -> Value:
            is_literal = isinstance(variable, Literal)
            return held(variable.val, variable.aval, self.device) if is_literal else known[variable]

        write([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *inputs])
        current = self
        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            for variable in equation.invars:
                if last_use[id(variable)] is equation and not isinstance(variable, Literal):
                    known.pop(variable, None)
            if step := {marks.TRACK: 1, marks.GRADIENT: -1}.get(equation.primitive):
                current = dataclasses.replace(current, depth=current.depth + step)
            write(equation.outvars, current._apply(equation, operands))
        return list(map(read, jaxpr.outvars))

    def _apply(self, equation: Equation, operands: list[Value]) -> Sequence[Value]:
        name = equation.primitive.name
        if equation.primitive is marks.TRACK:
            return _tracked(operands)
        if equation.primitive is marks.GRADIENT:
            return _gradient(operands[0], operands[1:], again=self.depth > 0)
        if name in control.PRIMITIVES:
            return self._enter(equation, operands)
        is_differentiated = any(isinstance(x, Tensor) and x.requires_grad for x in operands)
        given = zip(operands, equation.invars, strict=True)
        if (translation := translation_of(equation)) is None or not (
            is_differentiated or _suits_torch(equation, translation.takes_integers)
        ):
            return jaxprs.bind(equation, *(to_jax(value, variable.aval) for value, variable in given))
        function = ONE_SIDED.get(name, translation.function) if self.in_rule else translation.function
        aval = equation.outvars[0].aval
        tensors = [to_torch(value, variable.aval, self.device) for value, variable in given]
        found = function(Out(aval.shape, torch_dtype(aval.dtype), self.device), *tensors, **equation.params)
        return found if equation.primitive.multiple_results else [found]

    def _enter(self, equation: Equation, operands: list[Value]) -> Sequence[Value]:
        name, inner = equation.primitive.name, self
        if name in jaxprs.CUSTOM_RULES and not self.in_rule:
            inner = dataclasses.replace(self, in_rule=True)
            if self.watcher and any(isinstance(x, Tensor) and x.requires_grad for x in operands):
                self.watcher(equation, operands)
        follow = functools.partial(control.follow, inner.run, equation)
        if name in jaxprs.CHECKPOINTS and self.depth == 1 and _holds_a_mark(equation):
            return _Chunk.apply(follow, *operands)
        return follow(operands)


def _suits_torch(equation: Equation, takes_integers: bool) -> bool:
    """Whether torch is to compute it. Keys, unsigned words and most arithmetic on integers stay with JAX."""
    dtypes = {variable.aval.dtype for variable in (*equation.invars, *equation.outvars)}
    if any(map(stays_with_jax, dtypes)):
        return False
    return takes_integers or any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes)


def _holds_a_mark(equation: Equation) -> bool:
    return any(e.primitive is marks.TRACK for e in jaxprs.equations(control.body_of(equation).jaxpr))


def _tracked(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in tensors]


def _gradient(total: Tensor, tensors: Sequence[Tensor], *, again: bool) -> list[Tensor]:
    """JAX's gradient by a complex number is the conjugate of torch's."""
    if not total.requires_grad:
        return list(map(torch.zeros_like, tensors))
    found = torch.autograd.grad(total, tensors, create_graph=again, materialize_grads=True)
    return [gradient.conj() for gradient in found]


class _Chunk(torch.autograd.Function):
    """A chunk of the batch keeps no graph. The last derivative runs it again."""

    @staticmethod
    def forward(
        ctx: Context, fn: Callable[[list[Value]], list[Value]], *operands: Value
    ) -> tuple[Value, ...]:
        ctx.set_materialize_grads(False)
        ctx.fn, ctx.operands = fn, operands
        results = _Chunk._run(ctx)[1]
        detached = [value.detach() if isinstance(value, Tensor) else value for value in results]
        pairs = zip(detached, results, strict=True)
        ctx.mark_non_differentiable(*(d for d, r in pairs if isinstance(r, Tensor) and not r.requires_grad))
        return tuple(detached)

    @staticmethod
    def backward(ctx: Context, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        leaves, results = _Chunk._run(ctx)
        pairs = [(r, c) for r, c in zip(results, cotangents, strict=True) if c is not None]
        outputs, weights = [r for r, _ in pairs], [c for _, c in pairs]
        found = torch.autograd.grad(outputs, list(leaves.values()), weights, allow_unused=True)
        return None, *map(dict(zip(leaves, found, strict=True)).get, range(len(ctx.operands)))

    @staticmethod
    def _run(ctx: Context) -> tuple[dict[int, Tensor], list[Value]]:
        leaves = {
            n: x.detach().requires_grad_() for n, x in enumerate(ctx.operands) if ctx.needs_input_grad[n + 1]
        }
        with torch.enable_grad(), jax.enable_x64(True):
            return leaves, ctx.fn([leaves.get(n, operand) for n, operand in enumerate(ctx.operands)])
