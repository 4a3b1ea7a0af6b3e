"""The one table of rules, and the choice among them for a pass."""

import functools
from collections.abc import Mapping

from purepen._core.options import Function
from purepen._torch.compat.features import find
from purepen._torch.forward.table import REPLACEMENTS
from purepen._torch.rules.attention import multi_head, scaled
from purepen._torch.rules.fast import layers, piecewise, smooth
from purepen._torch.rules.fast import norms as fast_norms
from purepen._torch.rules.fast import pooling as fast_pooling
from purepen._torch.rules.rewrites import normalisation
from purepen._torch.rules.rule import Rule

_FAMILIES = (normalisation, scaled, multi_head, layers, fast_norms, piecewise, fast_pooling, smooth)
RULES: list[Rule] = [
    rule
    for family in _FAMILIES
    for rule in family.RULES
    if all(find(f"ops.aten.{kernel}") for kernel in rule.kernels)
]
RULES += [Rule([op], replacement, "vmap", order=1) for op, replacement in REPLACEMENTS.items()]


@functools.cache
def rules_for(order: int, *, fast: bool = True) -> Mapping[Function, Rule]:
    """Each op's rule in a pass that is differentiated `order` times: that of the highest order, then speed.

    A pass that is differentiated once so keeps torch's fused kernels. The `fast` rules have no forward mode.
    """
    wanted = [rule for rule in RULES if rule.order <= order and (fast or rule.reason != "speed")]
    wanted.sort(key=lambda rule: (rule.order, rule.reason == "speed"))
    return {op: rule for rule in wanted for op in rule.ops if op is not None}
