"""The few operations that the shared mathematics asks of a framework.

Each backend's `arrays` module implements this protocol; by custom it is passed around as `xp`.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

Array: TypeAlias = Any
"""A torch tensor or a JAX array."""

Tree: TypeAlias = Any
"""A pytree: arrays in nested tuples, lists, dicts and registered containers."""

DType: TypeAlias = Any
Device: TypeAlias = Any
Structure: TypeAlias = Any
"""A pytree without its leaves."""


class Arrays(Protocol):
    # Trees
    def flatten(self, tree: Tree, /) -> tuple[list[Array], Structure]: ...
    def unflatten(self, structure: Structure, leaves: Sequence[object], /) -> Tree: ...
    def tree_map(self, fn: Callable[..., object], tree: Tree, /, *others: Tree) -> Tree:
        """Map over the leaves other than None."""

    # Types
    def convert(self, argument: str, array: Array, device: Device, /) -> Array:
        """An array of any framework as one of this framework; `device` is where a foreign one goes."""

    def device_of(self, array: Array, /) -> Device: ...
    def is_own(self, value: object, /) -> bool:
        """Whether it is an array of this framework."""

    def is_float(self, array: Array, /) -> bool: ...
    def is_inexact(self, value: object, /) -> bool:
        """Whether it can have a gradient."""

    def is_trainable(self, array: Array, /) -> bool:
        """Whether it says that it needs a gradient, as only a torch tensor can."""

    def autocasts(self, array: Array, /) -> bool:
        """Whether mixed precision is on, so that real and fake may differ in dtype."""

    def cast(self, array: Array, dtype: DType, /) -> Array: ...
    def widen(self, array: Array, /) -> Array:
        """Half precision as float32; anything else unchanged."""

    def wide_dtype(self, array: Array, /) -> DType: ...
    def epsilon(self, array: Array, /) -> float:
        """The relative rounding error of the arithmetic that made `array`."""

    def copy(self, value: Tree, /) -> Tree:
        """What a critic may change in place without harm. Anything but a mutable array is itself."""

    def constant(self, array: Array, /) -> Array:
        """The same values, with no gradient."""

    def reported(self, array: Array, /) -> Array:
        """An array to report beside the value. torch keeps no graph for it; JAX can differentiate it."""

    def reported_root(self, squares: Array, /) -> Array:
        """A square root to report, with a finite gradient at zero."""

    # Indices
    def as_index(self, array: Array, like: Array, /) -> Array:
        """Integers, in the dtype that indexes and on the device of `like`."""

    def numbers_if_known(self, array: Array, /) -> list[int] | None:
        """The array's numbers, or None if they are being traced or captured."""

    def searchsorted(self, ends: Array, numbers: Array, /) -> Array:
        """How many of `ends` are no larger than each of the `numbers`."""

    def segment_sum(self, array: Array, owners: Array, size: int, /) -> Array: ...

    # Unsigned 32-bit words, for random draws
    def word(self, value: int, like: Array, /) -> Array: ...
    def count(self, size: int, like: Array, /) -> Array:
        """The words 0 to `size - 1`."""

    def wrap(self, words: Array, /) -> Array:
        """Modulo 2**32."""

    def key_words(self, key: Array, like: Array, /) -> tuple[Array, Array]:
        """The low and high word of a key that is None, an array or a generator."""

    def from_host(self, draw: Callable[[], Array], like: Array, /) -> Array | None:
        """The NumPy array that `draw` makes, if sending it is cheaper than making it on the device."""

    def fresh_uniform(self, size: int, like: Array, /) -> Array | None:
        """Draws from the global generator, where the framework has one."""

    def fresh_normal(self, like: Array, /) -> Array | None:
        """Normal draws from that generator, in at least float32."""

    # Arithmetic
    def broadcast_to(self, array: Array, shape: tuple[int, ...], /) -> Array: ...
    def zeros_like(self, array: Array, /) -> Array: ...
    def lerp(self, start: Array, end: Array, weight: Array, /) -> Array: ...
    def where(self, condition: Array, yes: Array, no: Array, /) -> Array: ...
    def amax(self, array: Array, /) -> Array: ...
    def std(self, array: Array, /) -> Array:
        """The standard deviation, with Bessel's correction."""

    def sum_of_squares(self, rows: Array, /) -> Array:
        """The sum of squares over all axes but the first, of at least two."""

    def sqrt(self, array: Array, /) -> Array: ...
    def log(self, array: Array, /) -> Array: ...
    def cos(self, array: Array, /) -> Array: ...
    def relu(self, array: Array, /) -> Array: ...
    def softplus(self, array: Array, /) -> Array: ...
    def concatenate(self, arrays: list[Array], /) -> Array: ...
    def is_known_to_hold(self, flag: Array, /) -> bool:
        """Whether the host can read it, and it is set. Under `vmap` it cannot."""

    def anywhere(self, flags: Array, /) -> bool:
        """Whether any is set. This waits for the device."""
