"""The one table of rules, by the name of the node."""

from purepen._torch.rules import convolution
from purepen._torch.rules.node import Rule
from purepen._torch.rules.rewrites import table as rewrites

RULES: dict[str, Rule] = {
    name: rule for family in (convolution, rewrites) for name, rule in family.RULES.items()
}
