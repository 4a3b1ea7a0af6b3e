"""JAX's primitives written in torch, a module for each family. `table.translates` says how to add one."""

from purepen._bridge.jax_to_torch.translations import elementwise, indexing, linear, reductions, shapes
from purepen._bridge.jax_to_torch.translations.elementwise import ONE_SIDED
from purepen._bridge.jax_to_torch.translations.table import TABLE, Out, translation_of

FAMILIES = (elementwise, indexing, linear, reductions, shapes)

__all__ = ["ONE_SIDED", "TABLE", "Out", "translation_of"]
