"""A pytree of the user's, as a flat list of arrays beside all the rest. Every engine can carry that."""

import dataclasses
import enum
import types
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from purepen._core.arrays import Array, Arrays, Structure, Tree
from purepen._core.frameworks import check_depth, describe, framework_of, is_array, too_deep


class Hole(enum.Enum):
    """Where an array belongs.

    A `TRACKED` one had a graph when it was packed. A `MEAN` is 0-d, and travels as one number a row, so that
    batches can split.
    """

    ARRAY = enum.auto()
    TRACKED = enum.auto()
    MEAN = enum.auto()


@dataclasses.dataclass(frozen=True, slots=True)
class Skeleton:
    """A pytree without its arrays. Both frameworks know it as a node with no children.

    `record` is a class that is no pytree, if the tree is the fields of one of its instances.
    """

    xp: Arrays
    structure: Structure
    leaves: tuple[object, ...]
    record: type | None = None

    def filled(self, arrays: Iterator[Array], constant: Callable[[Tree], Tree] = lambda leaf: leaf) -> Tree:
        def leaf(item: object) -> Tree:
            if isinstance(item, Hole):
                return next(arrays).mean() if item is Hole.MEAN else next(arrays)
            return item.filled(arrays) if isinstance(item, Skeleton) else constant(item)

        tree = self.xp.unflatten(self.structure, list(map(leaf, self.leaves)))
        if self.record is None:
            return tree
        instance = (
            types.SimpleNamespace() if self.record is types.SimpleNamespace else object.__new__(self.record)
        )
        for name, value in tree.items():
            object.__setattr__(instance, name, value)
        return instance

    def holes(self) -> Iterator[Hole]:
        for leaf in self.leaves:
            yield from (
                leaf.holes() if isinstance(leaf, Skeleton) else [leaf] if isinstance(leaf, Hole) else ()
            )


class Packed(NamedTuple):
    arrays: list[Array]
    skeleton: Skeleton

    def unpacked(self) -> Tree:
        return self.skeleton.filled(iter(self.arrays))

    def with_means(self) -> list[tuple[Array, bool]]:
        """Each array, and whether it stands for a mean."""
        return [(a, hole is Hole.MEAN) for a, hole in zip(self.arrays, self.skeleton.holes(), strict=True)]


def packed(xp: Arrays, tree: Tree, name: str, *, rows: int | None = None) -> Packed:
    """`name` says whose it is. With `rows`, each 0-d array is taken for a mean over so many."""
    packer = _Packer(xp, name, rows, [])
    try:
        return Packed(packer.arrays, packer.skeleton(tree))
    except RecursionError:  # of records within records
        raise too_deep(name) from None


class _Packer(NamedTuple):
    """Two closures that called each other would be a cycle, which would keep the arrays' graph alive."""

    xp: Arrays
    name: str
    rows: int | None
    arrays: list[Array]

    def skeleton(self, tree: Tree, record: type | None = None) -> Skeleton:
        check_depth(self.name, tree)
        leaves, structure = self.xp.flatten(tree)
        return Skeleton(self.xp, structure, tuple(map(self._hollowed, leaves)), record)

    def _hollowed(self, leaf: Tree) -> object:
        xp = self.xp
        if xp.is_own(leaf):
            is_mean = self.rows is not None and not leaf.ndim and xp.is_inexact(leaf)
            self.arrays.append(xp.broadcast_to(leaf, (self.rows or 0,)) if is_mean else leaf)
            return Hole.MEAN if is_mean else Hole.TRACKED if xp.is_trainable(leaf) else Hole.ARRAY
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            return self.skeleton(
                {f.name: getattr(leaf, f.name) for f in dataclasses.fields(leaf)}, type(leaf)
            )
        if type(leaf) is types.SimpleNamespace:
            return self.skeleton(vars(leaf), type(leaf))
        if not is_array(leaf) and framework_of(
            leaf if isinstance(leaf, dict) else getattr(leaf, "__dict__", None)
        ):
            raise TypeError(
                f"{self.name} must keep its arrays in tuples, lists, dicts, dataclasses or registered "
                f"pytrees; got {describe(leaf)}. Return the arrays that it holds."
            )
        return leaf


def arrays_in(xp: Arrays, tree: Tree) -> list[Array]:
    """The arrays in one of the library's own trees."""
    found: list[Array] = []
    xp.tree_map(found.append, tree)
    return found


def with_arrays(xp: Arrays, tree: Tree, arrays: Iterator[Array]) -> Tree:
    """The inverse of `arrays_in`."""
    return xp.tree_map(lambda _: next(arrays), tree)


def inexact_in(xp: Arrays, tree: Tree) -> list[Array]:
    """The arrays that can have a gradient."""
    return list(filter(xp.is_inexact, arrays_in(xp, tree)))


def with_inexact(xp: Arrays, tree: Tree, arrays: Iterable[Array]) -> Tree:
    """The inverse of `inexact_in`."""
    remaining = iter(arrays)
    return xp.tree_map(lambda array: next(remaining) if xp.is_inexact(array) else array, tree)
