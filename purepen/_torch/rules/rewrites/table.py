"""The rules for the nodes whose second derivative is missing, wrong, or NaN at some point."""

from purepen._torch.rules.node import Rule
from purepen._torch.rules.rewrites import (
    determinants,
    elementwise,
    losses,
    norms,
    recurrent,
    sampling,
    segments,
)

_FAMILIES = (determinants, elementwise, losses, norms, recurrent, sampling, segments)
RULES: dict[str, Rule] = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
