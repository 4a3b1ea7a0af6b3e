"""The generators that a critic draws from: seeded from a key, and rewound to draw the same again."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from types import ModuleType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from purepen._core.options import Function, Key
from purepen._core.random import HostPosition
from purepen._torch import arrays as xp
from purepen._torch.compat import private


class Position:
    """Where torch's global generators of the host and of `device` are now."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.states = device, [torch.default_generator.get_state()]
        if _has_generator(device):
            self.states.append(_module(device).get_rng_state(device))

    def restore(self) -> None:
        torch.set_rng_state(self.states[0])
        if _has_generator(self._device):
            _module(self._device).set_rng_state(self.states[1], self._device)

    def is_current(self) -> bool:
        with private.unobserved():
            return all(map(torch.equal, self.states, Position(self._device).states))


class FullPosition(Position):
    """A position with Python's and NumPy's generators too, for running the user's Python again."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._host = HostPosition()

    def restore(self) -> None:
        super().restore()
        self._host.restore()

    def is_current(self) -> bool:
        return self._host.is_current() and super().is_current()


@contextlib.contextmanager
def rewound(device: torch.device, to: Position | None = None) -> Iterator[None]:
    """Start the block's draws from `to`, and put the generators back afterwards."""
    start = FullPosition(device) if to is None else type(to)(device)
    try:
        (to or start).restore()
        yield
    finally:
        start.restore()


_seeded: dict["Generators", Position] = {}
"""The calls that have seeded the generators, on any thread, and where each is to leave them."""
_lock = threading.RLock()


class Generators:
    """The generators of one call. All threads share them, so without a key none is touched needlessly.

    Attributes:
        drew: Whether the critic drew in a block that was `forked`.
        is_unread: Whether the key is on a device, for which the host waits only if the critic draws.
    """

    def __init__(self, key: Key, device: torch.device) -> None:
        # A CUDA graph's replays draw from the generator that was captured.
        key, is_captured = key if key is None else xp.drawn_key(key), xp.is_capturing(device)
        self._key = None if is_captured or (isinstance(key, Tensor) and key.is_meta) else key
        self._start = None if is_captured else Position(device)
        self._host = HostPosition()
        self._forks: list[dict[torch.Generator, Tensor]] = []
        self._own: set[torch.Generator] = set()
        self.device, self.drew = device, False
        self.is_unread = self._key is not None and is_on_device(self._key)

    def seed(self) -> None:
        """`torch.manual_seed` would also touch every other device."""
        if self._key is None:
            return
        self.is_unread = False
        seed = xp.key_as_int(self._key) % 2**64
        seed ^= seed >> 32  # the host's generator reads only the low half
        with _lock:
            if self not in _seeded:
                _seeded[self] = Position(self.device)
            torch.default_generator.manual_seed(seed)
            if _has_generator(self.device):
                defaults = getattr(_module(self.device), "default_generators", None)
                (defaults[self.device.index] if defaults else _module(self.device)).manual_seed(seed)

    def close(self) -> None:
        """Take the seed back. If another thread has seeded since, that is left to its call."""
        self._forks = []
        if self not in _seeded:
            return
        with _lock:
            calls = [call for call in _seeded if call.device == self.device]
            if later := calls[calls.index(self) + 1 :]:
                _seeded[later[0]] = _seeded[self]
            else:
                _seeded[self].restore()
            del _seeded[self]

    def rewind(self) -> None:
        """Go back to the call's first position, so that a restart draws what the call would have drawn."""
        if (self._key is None or self.is_unread) and self._start and not self._start.is_current():
            self._start.restore()
        if not self._host.is_current():
            self._host.restore()

    def were_used(self) -> bool:
        return self.drew or not (self._start is None or self._start.is_current())

    def before_draw_from(self, own: torch.Generator) -> None:
        self._own.add(own)
        for states in self._forks:
            states.setdefault(own, own.get_state())

    @contextlib.contextmanager
    def forked(
        self, may_have_drawn: Callable[[], bool] | None = None, *, watches: bool = True
    ) -> Iterator[None]:
        """What the critic draws in the block, it will draw again after it.

        Unless it `may_have_drawn` from torch, where that is known, other threads' draws are not rewound.
        A generator of the critic's own is rewound if this block `watches` for it, or any mode has seen it.
        """
        start, modes = (Position if may_have_drawn else FullPosition)(self.device), private.function_modes()
        states = {own: own.get_state() for own in self._own}
        try:
            self._forks.append(states)
            private.set_function_modes([*modes, OwnGenerators(self)] if watches else modes)
            yield
        finally:
            if any(other is states for other in self._forks):  # unless an interrupt left it open until now
                private.set_function_modes(modes)
                self._forks = [other for other in self._forks if other is not states]
                if states or ((not may_have_drawn or may_have_drawn()) and not start.is_current()):
                    self.drew = True
                    start.restore()
                for generator, state in states.items():
                    generator.set_state(state)


class OwnGenerators(TorchFunctionMode):
    """Finds the generators that the critic passes to its ops."""

    def __init__(self, generators: Generators) -> None:
        self._generators = generators

    def __torch_function__(
        self, func: Function, types: object, args: xp.Arguments = (), kwargs: xp.Keywords | None = None
    ) -> xp.Argument:
        if kwargs and kwargs.get("generator") is not None:
            self._generators.before_draw_from(kwargs["generator"])
        return func(*args, **(kwargs or {}))


def is_on_device(key: Key) -> bool:
    return isinstance(key, Tensor) and not key.is_cpu


def _has_generator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _module(device: torch.device) -> ModuleType:
    return torch.get_device_module(device.type)
