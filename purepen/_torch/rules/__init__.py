"""Derivative rules: the same values as torch's ops, with cheaper second derivatives.

Each file has a table from the functions that `__torch_function__` receives to replacements with the same
signature. A replacement returns `NotImplemented` for what it does not cover, which then runs as it is.
"""

import functools

from purepen._torch.rewrites import REWRITES
from purepen._torch.rules import attention, layers, multi_head, norms, piecewise, pooling, smooth
from purepen._torch.watch import RuleSet


@functools.cache
def rule_set(*, merging: bool, forward_mode: bool) -> RuleSet:
    """`merging` adds what `purepen._torch.merge` needs. Our Functions have no forward-mode derivative."""
    needed = {**REWRITES, **attention.RULES, **norms.SPELLED_OUT, **layers.UNDER_VMAP}
    if forward_mode:
        return RuleSet(needed, needed)
    faster = {
        **piecewise.RULES,
        **pooling.RULES,
        **layers.RULES,
        **smooth.RULES,
        **norms.RULES,
        **attention.FUSED,
        **multi_head.RULES,
    }
    return RuleSet(needed, {**needed, **faster, **(layers.FOR_MERGING if merging else {})})
