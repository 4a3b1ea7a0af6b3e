"""Derivative rules: the same values as torch's ops, with cheaper second derivatives.

Each file has a table from the functions that `__torch_function__` receives to replacements with the same
signature. A replacement returns `NotImplemented` for what it does not cover, which then runs as it is.
"""

import functools

from purepen._torch.features import needing
from purepen._torch.rewrites import FIRST_ORDER, REWRITES, normalisation
from purepen._torch.rules import attention, layers, multi_head, norms, piecewise, pooling, sampling, smooth
from purepen._torch.watch import Order, RuleSet


@functools.cache
def rule_set(*, merging: bool, forward_mode: bool) -> RuleSet:
    """`merging` adds what `purepen._torch.merge` needs. Our Functions have no forward-mode derivative."""
    second, third = {**REWRITES, **attention.RULES}, normalisation.REWRITES
    needed = {**second, **layers.UNDER_VMAP}
    if forward_mode:
        everything = Order({**needed, **third}, {})
        return RuleSet(everything, everything, everything)
    faster = {
        **needing(piecewise.RULES, "threshold_backward", "leaky_relu_backward"),
        **pooling.RULES,
        **needing(layers.RULES, "convolution_backward"),
        **smooth.RULES,
        **needing(norms.RULES, "native_group_norm_backward", "native_layer_norm_backward"),
        **needing(sampling.RULES, "grid_sampler_2d_backward", "grid_sampler_3d_backward"),
        **attention.FUSED,
        **multi_head.RULES,
    }
    twice = {**needed, **faster, **(layers.FOR_MERGING if merging else {})}
    return RuleSet(
        once=Order({**FIRST_ORDER, **layers.UNDER_VMAP}, {**second, **third}),
        twice=Order(twice, third),
        more=Order({**twice, **third}, {}),
    )
