"""A case for every translation."""

from tests.oracle.cases import algebra, elementwise, layers, layout, recording, spatial
from tests.oracle.cases.common import CASES, NUMERICAL

FAMILIES = algebra, elementwise, layers, layout, recording, spatial

__all__ = ["CASES", "NUMERICAL"]
