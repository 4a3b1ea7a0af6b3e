"""Find the `custom_jvp` and `custom_vjp` functions whose rule is not the derivative of their primal."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr

from purepen._bridge.jax_to_torch import control, engine, float64, marks
from purepen._bridge.jax_to_torch.interpreter import Watcher, interpret
from purepen._bridge.jax_to_torch.values import Value, to_jax
from purepen._core.errors import UnsupportedCritic
from purepen._core.report import TOLERANCE
from purepen._jax import arrays as xp
from purepen._jax import jaxprs
from purepen._jax.jaxprs import Equation

Gradient = Callable[[Callable[[list[Array]], Array], list[Array]], list[Array]]
_TRUSTED = (str(Path(jax.__file__).parent), str(Path(__file__).parents[2]))
"""The folders whose custom rules are JAX's own, or ours."""


def notes(forward: ClosedJaxpr, inputs: Sequence[Array]) -> tuple[str, ...]:
    """Notes on the custom rules that are wrong, each tried on what it gets in the marked `forward`."""
    calls: dict[Equation, list[Value]] = {}
    interpret(jaxprs.without_constants(forward.jaxpr), [*forward.consts, *inputs], calls.__setitem__)
    wrong: dict[str, None] = {}
    for equation, operands in calls.items():
        if (name := _name(equation)) not in wrong and not _is_consistent(equation, operands, 2, TOLERANCE):
            wrong[name] = None
    return tuple(
        f"Suspect {name}: its rule is not the derivative of the function, to second order. For a "
        "straight-through estimator or a gradient reversal that is by design, since torch sees only the "
        "function; otherwise the rule is wrong."
        for name in wrong
    ) or ("No custom_jvp or custom_vjp rule explains this. Suspect an input that lies exactly on a kink.",)


def refusing_other_gradients() -> Watcher:
    """A watcher that raises at a custom rule whose first derivative is not its function's."""
    tried: set[Equation] = set()

    def watcher(equation: Equation, operands: list[Value]) -> None:
        if equation in tried or any(home in (name := _name(equation)) for home in _TRUSTED):
            return
        if not _is_consistent(equation, operands, 1, 1e-3):
            raise UnsupportedCritic(
                f'backend="torch" differentiates the function itself, but the rule of {name} gives another '
                'gradient, as a gradient reversal or a straight-through estimator does. Use backend="jax".'
            )
        tried.add(equation)

    return watcher


def _name(equation: Equation) -> str:
    name, _, place = control.body_of(equation).jaxpr.debug_info.func_src_info.partition(" at ")
    return f"{name} ({place})" if place else name


def _is_consistent(equation: Equation, operands: Sequence[Value], orders: int, tolerance: float) -> bool:
    given = float64.doubled([to_jax(x, v.aval) for x, v in zip(operands, equation.invars, strict=True)])
    chosen = [n for n, operand in enumerate(operands) if getattr(operand, "requires_grad", False)]

    def function(inputs: list[Array]) -> list[Array]:
        return float64.bind(
            equation, *(dict(enumerate(given)) | dict(zip(chosen, inputs, strict=True))).values()
        )

    inputs = [given[n] for n in chosen]
    claimed = _derivatives(lambda fn, inputs: jax.grad(fn)(inputs), function, orders, inputs)
    true = engine.run(functools.partial(_derivatives, marks.gradient, function, orders), inputs)
    pairs = zip(claimed, true, strict=True)
    return all(jnp.abs(a - b).max(initial=0) <= tolerance * jnp.abs(b).max(initial=0) for a, b in pairs)


def _derivatives(
    gradient: Gradient, function: Callable[[list[Array]], list[Array]], orders: int, inputs: list[Array]
) -> list[Array]:
    """The derivatives of a fixed, curved function of the results, in which every term takes part."""

    def derivative(fn: Callable[[list[Array]], list[Array]]) -> Callable[[list[Array]], list[Array]]:
        def curved(inputs: list[Array]) -> Array:
            return jnp.stack(
                [jnp.sin(a + 1).real.sum() for a in (*fn(inputs), *inputs) if xp.is_inexact(a)]
            ).sum()

        return functools.partial(gradient, curved)

    found: list[Array] = []
    for _ in range(orders):
        found += (function := derivative(function))(inputs)
    return found
