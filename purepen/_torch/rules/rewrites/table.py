"""The rules for the nodes whose second derivative is missing, wrong, or NaN at some point."""

from purepen._torch.rules.rewrites import (
    determinants,
    elementwise,
    losses,
    norms,
    recurrent,
    sampling,
    segments,
)
from purepen._torch.rules.rule import Rule

_FAMILIES = (determinants, elementwise, losses, norms, recurrent, sampling, segments)
RULES: dict[str, Rule] = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
