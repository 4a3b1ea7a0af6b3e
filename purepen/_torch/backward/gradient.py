"""`purepen.autograd.grad`: torch's own pass over the caller's graph, with the rules on its nodes."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from purepen._core.arrays import Tree
from purepen._torch import graph
from purepen._torch.backward import pruning
from purepen._torch.compat import patches, private
from purepen._torch.compat.private import Node, pytree
from purepen._torch.functions import checks, recorded
from purepen._torch.rules.hooks import Hooks
from purepen._torch.rules.normalisation import layouts
from purepen._torch.rules.rule import Gradients, is_eager
from purepen._torch.rules.table import pays, rules_for
from purepen._torch.settings import NO_CHANGE

End: TypeAlias = Tensor | GradientEdge
"""Where a backward pass starts or stops."""


def grad(
    outputs: Tree, inputs: Tree, given: Tree, *, create_graph: bool, is_grads_batched: bool, **options: Tree
) -> Tree:
    """The arguments are `torch.autograd.grad`'s, which checks them."""
    by_torch = functools.partial(torch.autograd.grad, create_graph=create_graph, **options)
    if not create_graph or (patches.listener() and not is_grads_batched):  # a call gives it the rules
        return by_torch(outputs, inputs, given, is_grads_batched=is_grads_batched)
    starts, named = _listed(outputs), type(inputs) is dict
    ends = list(inputs.values()) if named else _listed(inputs)
    if is_grads_batched:
        found = _of_each_cotangent(by_torch, starts, ends, given)
    else:
        found = with_rules(lambda: by_torch(starts, ends, given), starts, ends)
    return dict(zip(inputs, found, strict=True)) if named else tuple(found)


def with_rules(backward: Callable[[], Gradients], starts: Sequence[End], ends: Sequence[End]) -> Gradients:
    """Run `backward`, a pass from `starts` to `ends` that records a graph, with the rules on its nodes."""
    last = list(map(graph.node_of, ends))
    # One of several ends may have been computed from another, and the pass then goes on through it.
    stops = {node: end for node, end in zip(last, ends, strict=True) if isinstance(end, Tensor)}
    nodes = graph.behind(map(graph.node_of, starts), stops if len(ends) == 1 else ())
    layouts.mend(nodes)
    custom = checks.custom_nodes(nodes) if is_eager() else []
    is_large = is_eager() and pays(nodes)
    order = pruning.parents_first(nodes) if is_large else []
    prunes = is_large and pruning.is_safe(nodes, last) and not pruning.has_computed_bias(order, last)
    rules = rules_for(is_last=False, prunes=prunes, is_large=is_large)
    with Hooks(rules) as hooks, recorded.checked(custom) if custom else NO_CHANGE:
        found = _run(backward, hooks.put_on(nodes) + custom)
    return pruning.with_zeros(found, last, order, hooks.pruned, stops) if hooks.pruned else found


def of_the_critics_own(backward: Callable[[], Gradients], nodes: Sequence[Node]) -> Gradients:
    """Run the critic's own `backward` with the rules. The call checks the custom Functions itself."""
    layouts.mend(nodes)
    with Hooks(rules_for(is_last=False, prunes=False)) as hooks:
        return _run(backward, hooks.put_on(nodes))


def of_a_pullback(backward: Callable[[], Gradients], nodes: Sequence[Node]) -> Gradients:
    """`of_the_critics_own`, for the nodes of a `torch.func.vjp` that has returned.

    A closed form would join that spent graph, and not the one beneath it. Inside a transform, even a `vmap`
    over nothing, the rules use none.
    """
    found = list[Tensor | None]()

    def run(nothing: Tensor) -> Tensor:
        found.extend(of_the_critics_own(backward, nodes))
        return nothing

    torch.vmap(run)(torch.empty(1))
    return tuple(found)


def _run(backward: Callable[[], Gradients], ruled: Sequence[Node]) -> Gradients:
    """Run the pass on this thread, which numbers new nodes in order. On a device's, in-place ops fail."""
    with torch.autograd.set_multithreading_enabled(False):
        return private.reading_twice(ruled, functools.partial(patches.unheard, backward))


def _of_each_cotangent(
    by_torch: Callable[..., Gradients], starts: Sequence[End], ends: Sequence[End], given: Tree
) -> Gradients:
    """The gradients for `is_grads_batched`, whose `vmap` is older than `torch.func`'s and takes no rule."""
    rules, cotangents = rules_for(is_last=False, prunes=False), _listed(given)
    with Hooks(rules) as hooks:
        nodes = hooks.put_on(graph.behind(map(graph.node_of, starts)))
    sizes = {len(g) if isinstance(g, Tensor) and g.ndim else 0 for g in cotangents}
    if all(rules[type(node)].reason == "speed" for node in nodes) or len(sizes) > 1 or 0 in sizes:
        return by_torch(starts, ends, given, is_grads_batched=True)
    rows = [
        with_rules(functools.partial(by_torch, starts, ends, row, retain_graph=True), starts, ends)
        for row in zip(*cotangents, strict=True)
    ]
    return pytree.tree_map(lambda *parts: None if parts[0] is None else torch.stack(parts), *map(list, rows))


def _listed(ends: Tree) -> list[Tree]:
    return [ends] if ends is None or isinstance(ends, End) else list(ends)
