"""The one table of rules, keyed by node, and the choice among them for a backward pass."""

import functools
from collections.abc import Iterable, Mapping

from purepen._torch.compat import private
from purepen._torch.compat.private import Node
from purepen._torch.rules import convolution, piecewise, smooth
from purepen._torch.rules.attention import nodes as attention
from purepen._torch.rules.normalisation import batch, group, layer
from purepen._torch.rules.rewrites import (
    determinants,
    elementwise,
    losses,
    norms,
    recurrent,
    sampling,
    segments,
)
from purepen._torch.rules.rule import Rule, has_large_output, is_eager

_FAMILIES = (
    *(convolution, piecewise, smooth, batch, group, layer, attention),
    *(determinants, elementwise, losses, norms, recurrent, sampling, segments),
)
RULES: dict[str, Rule] = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}


def pays(nodes: Iterable[Node]) -> bool:
    """Whether a graph has a node so large that the rules for speed save more time than their Python takes."""
    rules = _chosen(True, False, True, True)
    return any((rule := rules.get(type(node))) and (rule.pays or has_large_output)(node) for node in nodes)


def rules_for(*, is_last: bool, prunes: bool, is_large: bool = False) -> Mapping[type, Rule]:
    """The rules for a pass that begins now, by the type of node.

    Args:
        is_last: Whether its results will be differentiated only once.
        prunes: Whether to drop the second derivatives that are zero.
        is_large: Whether each rule for speed is known to pay, so that no node need be asked.
    """
    return _chosen(is_eager(), is_last, prunes, is_large)


@functools.cache
def _chosen(eager: bool, is_last: bool, prunes: bool, is_large: bool) -> Mapping[type, Rule]:
    found = {}
    for name, rule in RULES.items():
        if (
            name not in private.NODE_TYPES
            or (rule.is_eager and not eager)
            or (rule.reason == "zeros" and not prunes)
        ):
            continue
        is_for_speed = rule.reason == "speed" or (rule.reason == "third" and is_last)
        if rule.reason == "third" and is_last and not eager:
            rule = rule._replace(applies=_differentiates_weight)
        elif is_for_speed and rule.pays and not is_large:
            rule = rule._replace(applies=rule.pays)
        found[private.NODE_TYPES[name]] = rule
    return found


def _differentiates_weight(norm: Node) -> bool:
    """`vmap` spells out that gradient with the saved statistics as constants, so its derivative is wrong."""
    return norm.next_functions[1][0] is not None
