"""The primitives that hold jaxprs: calls, branches and loops."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import torch
from jax.extend.core import ClosedJaxpr, Jaxpr
from torch import Tensor

from purepen._bridge.jax_to_torch.values import Value
from purepen._jax.jaxprs import CHECKPOINTS, CUSTOM_RULES, Equation, plain

CALLS = ("jit", "closed_call", "core_call", *CHECKPOINTS, *CUSTOM_RULES)
PRIMITIVES = (*CALLS, "cond", "scan", "while")
Run = Callable[[ClosedJaxpr | Jaxpr, list[Value]], list[Value]]


class Body(NamedTuple):
    """A jaxpr that takes its equation's operands after the first `skipped`, and passes on the `carried`."""

    jaxpr: Jaxpr
    skipped: int = 0
    carried: slice = slice(0, 0)


def body_of(equation: Equation) -> Body:
    """The body of an equation of any of `PRIMITIVES` but `cond`."""
    params, name = equation.params, equation.primitive.name
    jaxpr = plain(params["body_jaxpr"] if name == "while" else called_by(equation))
    if name == "while":
        return Body(jaxpr, params["cond_nconsts"], slice(params["body_nconsts"], None))
    if name == "scan":
        groups = params.get("ft_in")  # from JAX 0.11
        consts, carry = (
            (params["num_consts"], params["num_carry"]) if groups is None else map(len, groups.unpack()[:2])
        )
        return Body(jaxpr, 0, slice(consts, consts + carry))
    return Body(jaxpr)


def called_by(equation: Equation) -> ClosedJaxpr | Jaxpr:
    """The jaxpr that an equation calls. For a custom rule, that is the primal function."""
    return equation.params["jaxpr" if "jaxpr" in equation.params else "call_jaxpr"]


def follow(run: Run, equation: Equation, operands: list[Value]) -> list[Value]:
    params = equation.params
    match equation.primitive.name:
        case "cond":
            return run(params["branches"][int(operands[0])], operands[1:])
        case "while":
            _, skipped, carried = body_of(equation)
            inputs = operands[skipped:]
            while run(params["cond_jaxpr"], [*operands[:skipped], *inputs[carried]])[0]:
                inputs[carried] = run(params["body_jaxpr"], inputs)
            return inputs[carried]
        case "scan":
            return _scan(run, equation, operands)
    return run(called_by(equation), operands)


def _scan(run: Run, equation: Equation, operands: list[Value]) -> list[Value]:
    carried, order = body_of(equation).carried, -1 if equation.params["reverse"] else 1
    inputs, count = operands[: carried.stop], carried.stop - carried.start
    sequences, steps = [list(sequence) for sequence in operands[carried.stop :]], []
    for step in range(equation.params["length"])[::order]:
        results = run(called_by(equation), [*inputs, *(sequence[step] for sequence in sequences)])
        inputs[carried] = results[:count]
        steps.append(results[count:])
    stacked = [
        (torch if isinstance(parts[0], Tensor) else jnp).stack(parts)
        for parts in zip(*steps[::order], strict=True)
    ]
    empty = [] if steps else [jnp.zeros(v.aval.shape, v.aval.dtype) for v in equation.outvars[count:]]
    return [*inputs[carried], *stacked, *empty]
