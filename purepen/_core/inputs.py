"""Check the caller's arrays and bring them into the critic's framework."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from purepen._core.arrays import Array, Arrays, Device, Structure, Tree
from purepen._core.frameworks import check_depth, describe, is_array, is_jax_key
from purepen._core.options import Arguments
from purepen._core.samples import Samples, rows_of
from purepen._core.trees import Hole, Skeleton


class Data(NamedTuple):
    """`real` or `fake`, flattened."""

    name: str
    leaves: list[Array]
    structure: Structure
    rows: int


def checked_data(
    xp: Arrays, name: str, tree: Tree, device: Device, pack: int, *, detach: bool, needs_batch: bool
) -> Data:
    leaves, structure = xp.flatten(tree)
    if not leaves or not all(map(is_array, leaves)):
        raise TypeError(
            f"{name} must be an array or a pytree of arrays; got {describe(tree)}. "
            "The order of the arguments is (critic_fn, params, real, fake)."
        )
    leaves = [xp.convert(name, leaf, device) for leaf in leaves]
    for leaf in leaves:
        if not xp.is_float(leaf):
            raise TypeError(
                f"{name} must be real floating-point to have a gradient; got dtype {leaf.dtype}. Cast it to "
                "a float, pass labels in args, and split complex data into real and imaginary parts."
            )
        if needs_batch and (leaf.ndim == 0 or leaf.shape[0] != leaves[0].shape[0]):
            raise ValueError(
                f"{name} needs a leading batch axis, of one size in all its arrays; got {_shapes(leaves)}. "
                f"Are params and {name} swapped? The order is (critic_fn, params, real, fake)."
            )
        if 0 in leaf.shape:
            raise ValueError(f"{name} must not be empty; got shape {tuple(leaf.shape)}. Skip empty batches.")
        check_device(xp, name, leaf, leaves[0])
    rows = rows_of(leaves)
    if rows % pack:
        raise ValueError(f"{name} needs a multiple of pack={pack} rows; got {rows}. Drop the spare rows.")
    return Data(name, [xp.constant(leaf) for leaf in leaves] if detach else leaves, structure, rows)


def matched(xp: Arrays, real: Data, fake: Data, *, paired: bool) -> Data:
    """`fake` with its leaves in `real`'s order, checked against it."""
    leaves = fake.leaves
    if fake.structure != real.structure:
        leaves = _leaves_like(xp, real, "fake", xp.unflatten(fake.structure, leaves))
    if paired and any(a.shape != b.shape for a, b in zip(real.leaves, leaves, strict=True)):
        raise ValueError(
            f"real and fake are paired here, so their shapes must be equal; got {_shapes(real.leaves)} and "
            f"{_shapes(leaves)}. Generate as many fakes as there are reals, in a short last batch too."
        )
    for a, b in zip(real.leaves, leaves, strict=True):
        check_device(xp, "fake", b, a)
        if a.dtype != b.dtype and not xp.autocasts(a):
            raise TypeError(
                f"real and fake must have one dtype; got {a.dtype} and {b.dtype}. Cast one to the other's."
            )
    return Data(fake.name, leaves, real.structure, fake.rows)


def check_device(xp: Arrays, name: str, array: Array, data: Array) -> None:
    here, there = xp.device_of(array), xp.device_of(data)
    if here != there:
        raise ValueError(f"{name} must be on the data's device, {there}; got {here}. Move it there.")


def checked_arguments(
    xp: Arrays, given: Arguments, data: Data, samples: Samples | None, *, detach: bool
) -> tuple[Skeleton | None, list[Array]]:
    """The arrays that travel with the batch, and the rest.

    With `samples` the batch may be split, so an array with another first axis is left in the rest.
    """
    if not (given.args or given.kwargs):
        return None, []
    keys = {}
    for key, value in given.by_key().items():
        check_depth(key, value)
        keys.update(dict.fromkeys(map(id, xp.flatten(value)[0]), key))
    leaves, structure = xp.flatten((given.args, given.kwargs))
    arrays = []
    for slot, leaf in enumerate(leaves):
        if not is_array(leaf) or isinstance(leaf, np.generic):
            continue
        if is_jax_key(leaf) and (leaf.dtype == np.uint32 or leaf.shape[:1] != (data.rows,)):
            continue
        array = xp.convert(keys.get(id(leaf), "args"), leaf, xp.device_of(data.leaves[0]))
        leaves[slot] = array = xp.constant(array) if detach else array
        if array.ndim and (samples is None or array.shape[0] in (data.rows, samples.size)):
            leaves[slot] = Hole.ARRAY
            arrays.append(array)
    return Skeleton(xp, structure, tuple(leaves)), arrays


def checked_alpha(xp: Arrays, alpha: Tree, data: Data, samples: Samples) -> list[Array]:
    """One array for each leaf of the data, with as many rows, that broadcasts to it."""
    alphas, size = [], samples.size
    for given, leaf in zip(_for_each_leaf(xp, "alpha", alpha, data), data.leaves, strict=True):
        if tuple(given.shape) in ((size,), (size, *(1,) * (leaf.ndim - 1))):
            alphas.append(samples.spread(given, leaf))
        elif given.shape == leaf.shape:
            alphas.append(xp.cast(given, leaf.dtype))
        else:
            raise ValueError(
                f"alpha must have shape ({size},), one weight a sample, or the data's shape "
                f"{tuple(leaf.shape)}; got {tuple(given.shape)}. Leave it out to have it drawn."
            )
    return alphas


def checked_masks(xp: Arrays, mask: Tree, data: Data) -> list[Array]:
    """One array for each leaf of the data, with as many rows, that broadcasts to it."""
    masks = []
    for given, leaf in zip(_for_each_leaf(xp, "mask", mask, data), data.leaves, strict=True):
        shape = (1,) * (leaf.ndim - given.ndim) + tuple(given.shape)
        if len(shape) != leaf.ndim or any(m not in (1, n) for m, n in zip(shape, leaf.shape, strict=True)):
            raise ValueError(
                f"mask must broadcast to {data.name}'s shape {tuple(leaf.shape)}; got {tuple(given.shape)}. "
                "Add axes of size 1 where it is shared."
            )
        masks.append(xp.broadcast_to(given, (*leaf.shape[:1], *shape[1:])))
    return masks


def checked_noise(xp: Arrays, noise: Tree, data: Data) -> list[Array]:
    hint = " Its scale is the kind's: Kind.named(..., noise=0.1)."
    arrays = _for_each_leaf(xp, "noise", noise, data, hint)
    if any(not xp.is_float(a) or a.shape != b.shape for a, b in zip(arrays, data.leaves, strict=True)):
        raise ValueError(
            f"noise must be floating-point, with {data.name}'s shape {_shapes(data.leaves)}; got "
            f"{' / '.join(map(describe, arrays))}. Leave it out to have it drawn."
        )
    return arrays


def _for_each_leaf(xp: Arrays, name: str, given: Tree, data: Data, hint: str = "") -> list[Array]:
    """`given` is one array for all of the data's leaves, or a pytree like the data."""
    leaves = [given] * len(data.leaves) if is_array(given) else _leaves_like(xp, data, name, given)
    if not all(map(is_array, leaves)):
        raise TypeError(
            f"{name} must be an array, or a pytree of them like the data; got {describe(given)}.{hint}"
        )
    arrays = [xp.convert(name, leaf, xp.device_of(data.leaves[0])) for leaf in leaves]
    for array in arrays:
        check_device(xp, name, array, data.leaves[0])
    return arrays


def _leaves_like(xp: Arrays, data: Data, name: str, tree: Tree) -> list[Array]:
    message = f"{name} must be a pytree with the structure of {data.name}; got {{}}. Nest them alike."
    try:
        leaves = [tree] if data.structure is None else data.structure.flatten_up_to(tree)
    except (TypeError, ValueError) as error:
        raise ValueError(message.format(f"{describe(tree)} ({error})")) from None
    if name == "fake" and not all(map(is_array, leaves)):
        raise ValueError(message.format(describe(tree)))
    return leaves


def _shapes(leaves: Sequence[Array]) -> str:
    return " / ".join(str(tuple(leaf.shape)) for leaf in leaves)
