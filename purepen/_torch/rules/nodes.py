"""The one table of rules, by the name of the node."""

from purepen._torch.rules import convolution, piecewise, smooth
from purepen._torch.rules.attention import nodes as attention
from purepen._torch.rules.node import Rule
from purepen._torch.rules.normalisation import batch, group, layer

_FAMILIES = (convolution, piecewise, smooth, batch, group, layer, attention)
RULES: dict[str, Rule] = {name: rule for family in _FAMILIES for name, rule in family.RULES.items()}
