"""Bound a JAX critic's memory through both derivatives, by rewriting its jaxpr. JAX is not patched."""

from purepen._jax.memory.rewrite import rewritten

__all__ = ["rewritten"]
