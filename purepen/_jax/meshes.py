"""What splitting a batch needs under `shard_map`, and on a mesh whose axes are explicit."""

import math
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from purepen._core.arrays import Tree


def batch_sharding(array: Array) -> NamedSharding | None:
    """How its type spreads the batch over devices, if it does."""
    typed: Tree = jax.typeof(array).sharding
    if (axes := next(iter(typed.spec), None)) is None:
        return None
    return NamedSharding(
        (typed if isinstance(array, jax.core.Tracer) else cast(NamedSharding, array.sharding)).mesh,
        PartitionSpec(axes),
    )


def spread(tree: Tree, batch: NamedSharding | None) -> Tree:
    """Shard each array's batch, if the devices divide it."""
    if batch is None:
        return tree
    axes = batch.spec[0]
    devices = math.prod(batch.mesh.shape[name] for name in jax.tree.leaves(axes))
    return jax.tree.map(lambda array: _with(array, batch, None if len(array) % devices else axes), tree)


def gathered(tree: Tree) -> Tree:
    """Put each array's whole batch on every device, since JAX slices and loops over no other."""
    return jax.tree.map(lambda a: _with(a, batch, None) if (batch := batch_sharding(a)) else a, tree)


def _with(array: Array, batch: NamedSharding, axes: Tree) -> Array:
    spec = PartitionSpec(axes, *jax.typeof(array).sharding.spec[1:])
    return jax.sharding.reshard(array, NamedSharding(batch.mesh, spec))


def for_each_shard(parameters: Tree, data: Array) -> Tree:
    """Copies of the parameters whose gradients `shard_map` does not sum over the shards."""
    return jax.tree.map(
        lambda p: p + jnp.zeros_like(gathered(data), jnp.result_type(p), shape=()), parameters
    )
