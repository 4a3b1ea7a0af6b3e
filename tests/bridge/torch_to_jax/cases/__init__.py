"""A case for every translation."""

from tests.bridge.torch_to_jax.cases import algebra, elementwise, layers, layout, recording, spatial
from tests.bridge.torch_to_jax.cases.common import CASES, NUMERICAL

FAMILIES = algebra, elementwise, layers, layout, recording, spatial

__all__ = ["CASES", "NUMERICAL"]
