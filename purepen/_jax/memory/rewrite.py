"""Run a jaxpr with its long attention by blocks, and its checkpoints good for two derivatives.

With `differences`, a custom rule that has only one derivative gets a second from `difference.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr

from purepen._core.arrays import Tree
from purepen._core.options import Function
from purepen._core.samples import rows_of
from purepen._jax import difference, jaxprs
from purepen._jax.jaxprs import CHECKPOINTS, Equation, equations, inner_jaxprs
from purepen._jax.memory.attention import Blocked, holds_a_matrix, is_long_softmax
from purepen._jax.memory.nodes import Node, given, nodes

_WITH_BODY = (*CHECKPOINTS, "scan", "cond")


class Changes(NamedTuple):
    """Whether custom rules get `differences`, and the `share` of the batch that the jaxpr is of."""

    differences: bool
    share: float


def rewritten(
    forward: Callable[..., Tree], show: Callable[[Jaxpr], None], rows: int, *, differences: bool = False
) -> Callable[..., Tree]:
    """`forward`, in less memory. If it cannot be traced, as it branches on a value, it is run as it is.

    `show` sees each trace. `rows` is the whole batch's length: under `vmap`, `forward` sees one sample.
    """

    def anew(*args: Tree) -> Tree:
        try:
            traced, shapes = jaxprs.trace(lambda x: forward(x, *args[1:]), args[0])
        except jaxprs.NEEDS_VALUES:
            return forward(*args)
        show(traced.jaxpr)
        run: Function = (
            functools.partial(_run, Changes(differences, rows_of(args[0]) / rows))
            if _needs_rewriting(differences, traced.jaxpr)
            else jax.core.eval_jaxpr
        )
        return jax.tree.unflatten(jax.tree.structure(shapes), run(traced.jaxpr, traced.consts, *args[0]))

    return anew


def _needs_rewriting(differences: bool, jaxpr: Jaxpr) -> bool:
    names = (*CHECKPOINTS, *(jaxprs.CUSTOM_RULES if differences else ()))
    return any(e.primitive.name in names or is_long_softmax(e) for e in equations(jaxpr))


def _run(changes: Changes, jaxpr: Jaxpr, consts: Sequence[Array], *args: Array) -> list[Array]:
    order: list[Node] = []
    outputs = nodes(
        jaxpr,
        given([*consts, *args]),
        order,
        lambda f: holds_a_matrix(f) or _needs_rewriting(changes.differences, f),
    )
    blocked = {node: found for node in order if (found := Blocked.at(node, changes.share))}
    needed = {*outputs, *(node for node in order if node.equation.effects)}
    for node in reversed(order):
        if node in needed:
            needed.update(blocked[node].inputs if node in blocked else node.operands)
    for node in order:
        if node in blocked and node in needed:
            node.results += blocked[node](*(operand.value for operand in blocked[node].inputs))
        elif node in needed and not node.results:
            node.results += _bind(changes, node.equation, *(operand.value for operand in node.operands))
    return [node.value for node in outputs]


def _bind(changes: Changes, equation: Equation, *operands: Array) -> list[Array]:
    name, params, differences = equation.primitive.name, equation.params, changes.differences
    if differences and difference.lacks_second_derivative(equation):
        return difference.differenced(equation, *operands)
    if name in _WITH_BODY and any(_needs_rewriting(differences, body) for body in inner_jaxprs(equation)):
        equation = equation.replace(
            params={
                key: jax.tree.map(functools.partial(_rewritten, changes), part)
                for key, part in params.items()
            }
        )
    run: Callable[..., list[Array]] = functools.partial(jaxprs.bind, equation)
    if name in CHECKPOINTS:  # each derivative uses up one checkpoint
        run = jax.checkpoint(run, policy=params["policy"])
    return run(*operands)


def _rewritten(changes: Changes, body: Tree) -> Tree:
    if not isinstance(body, ClosedJaxpr | Jaxpr):
        return body
    jaxpr = jaxprs.plain(body)
    run = functools.partial(_run, changes, jaxpr, getattr(body, "consts", ()))
    traced = jax.make_jaxpr(run)(*(variable.aval for variable in jaxpr.invars))
    if isinstance(body, ClosedJaxpr):
        return traced
    return body if traced.consts else traced.jaxpr
