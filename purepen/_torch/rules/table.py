"""The one table of rules, and the choice among them for a pass."""

import functools
from collections.abc import Mapping

from purepen._core.options import Function
from purepen._torch.compat.features import find
from purepen._torch.rules.attention import multi_head, scaled
from purepen._torch.rules.fast import layers, piecewise, smooth
from purepen._torch.rules.fast import norms as fast_norms
from purepen._torch.rules.fast import pooling as fast_pooling
from purepen._torch.rules.fast import sampling as fast_sampling
from purepen._torch.rules.rewrites import (
    activations,
    cells,
    ctc,
    determinants,
    distances,
    embeddings,
    margins,
    normalisation,
    norms,
    packing,
    pooling,
    products,
    quantization,
    recurrent,
    resampling,
    sampling,
    segments,
    singularities,
    spread,
)
from purepen._torch.rules.rule import Rule

_FAMILIES = (
    *(activations, cells, ctc, determinants, distances, embeddings, margins, normalisation, norms, packing),
    *(pooling, products, quantization, recurrent, resampling, sampling, segments, singularities, spread),
    *(scaled, multi_head, layers, fast_norms, piecewise, fast_pooling, fast_sampling, smooth),
)
RULES: list[Rule] = [
    rule
    for family in _FAMILIES
    for rule in family.RULES
    if all(find(f"ops.aten.{kernel}") for kernel in rule.kernels)
]


@functools.cache
def rules_for(order: int, *, fast: bool = True) -> Mapping[Function, Rule]:
    """Each op's rule in a pass that is differentiated `order` times: that of the highest order, then speed.

    A pass that is differentiated once so keeps torch's fused kernels. The `fast` rules have no forward mode.
    """
    wanted = [rule for rule in RULES if rule.order <= order and (fast or rule.reason != "speed")]
    wanted.sort(key=lambda rule: (rule.order, rule.reason == "speed"))
    return {op: rule for rule in wanted for op in rule.ops if op is not None}
