"""The rules for the nodes whose second derivative is missing, wrong, or NaN at some point."""

from purepen._torch.rules import (
    determinants,
    elementwise,
    losses,
    recurrent,
    sampling,
    segments,
    vector_norms,
)
from purepen._torch.rules.node import Rule

_FAMILIES = (determinants, elementwise, losses, recurrent, sampling, segments, vector_norms)
RULES: dict[str, Rule] = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
