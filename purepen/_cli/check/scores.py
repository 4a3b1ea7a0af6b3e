"""Pick the scores out of what a critic returns, by `--score`: keys, indices and fields, joined by dots."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence

from purepen._cli.usage import CommandError
from purepen._core.arrays import Array, Tree
from purepen._core.frameworks import describe, is_array

EVERY = "all"
_LIKELY = re.compile(r"logit|score|adv|valid", re.IGNORECASE)


def pick(path: str | None, output: Tree) -> list[Array]:
    """Every array at `path`. There are none if the output has no such part."""
    found = [output]
    for step in path.split(".") if path else ():
        found = [part for node in found for part in _parts_called(step, node)]
    return [array for node in found for array in _arrays_in(node).values()]


def checked_path(path: str | None, output: Tree, batch: int) -> str | None:
    """`path`, or that of the only array. One that leads nowhere is refused, with the likeliest instead."""
    arrays, picked = _arrays_in(output), pick(path, output)
    if not arrays:
        raise CommandError(f"the critic must return an array of scores, but it returns {describe(output)}.")
    if path and "" in arrays:
        raise CommandError(f"the critic returns one array, so leave out --score {path}.")
    if picked and (path or len(picked) == 1):
        return path or next(iter(arrays)) or None
    fault = f"nothing at --score {path}" if path else f"{len(arrays)} arrays"
    listed = [f"{name} of shape {tuple(array.shape)}" for name, array in arrays.items()]
    raise CommandError(
        f"the critic returns {fault}: {', '.join(listed[:8])}{', ...' * (len(listed) > 8)}. "
        f"Pick the scores, probably with --score {_likeliest(arrays, batch)}."
    )


def _likeliest(arrays: Mapping[str, Array], batch: int) -> str:
    """Floats with a batch axis, then a telling name, then the fewest numbers for each sample."""

    def doubt(name: str) -> tuple[bool, bool, int]:
        array = arrays[name]
        is_usable = "float" in str(array.dtype) and tuple(array.shape[:1]) == (batch,)
        return not is_usable, not _LIKELY.search(name), math.prod(array.shape)

    are_patches = all(array.ndim > 2 and 1 in (array.shape[1], array.shape[-1]) for array in arrays.values())
    return EVERY if are_patches and all(map(str.isdecimal, arrays)) else min(arrays, key=doubt)


def _parts_called(step: str, node: Tree) -> Sequence[Tree]:
    parts = _parts(node)
    if step in parts:
        return [parts[step]]
    if isinstance(node, list | tuple) and re.fullmatch(r"-?\d+", step):
        return node[int(step) :][:1] if int(step) >= -len(node) else []
    return list(parts.values()) if step == EVERY else []


def _parts(node: Tree) -> dict[str, Tree]:
    if isinstance(node, Mapping):
        return {str(key): value for key, value in node.items()}
    if isinstance(node, list | tuple):
        return dict(zip(getattr(node, "_fields", map(str, range(len(node)))), node, strict=True))
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    return {field.name: getattr(node, field.name) for field in fields}


def _arrays_in(node: Tree) -> dict[str, Array]:
    """The arrays in a pytree, by their paths."""
    if is_array(node):
        return {"": node}
    return {
        f"{name}.{path}".removesuffix("."): array
        for name, part in _parts(node).items()
        for path, array in _arrays_in(part).items()
    }
