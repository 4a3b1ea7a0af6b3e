"""Where the global generators are, and how to make code draw the same again."""

import contextlib
from collections.abc import Iterator
from types import ModuleType

import torch

from purepen._torch.compat import private


class Position:
    """Where the global generators of the host and of `device` are now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.seed = torch.initial_seed()
        self.states = [torch.get_rng_state()]
        if _has_generator(device):
            self.states.append(_module(device).get_rng_state(device))

    def restore(self) -> None:
        torch.set_rng_state(self.states[0])
        if _has_generator(self._device):
            _module(self._device).set_rng_state(self.states[1], self._device)

    def is_current(self) -> bool:
        with private.unobserved():
            return all(map(torch.equal, self.states, Position(self._device).states))

    def is_unused_since(self, earlier: "Position") -> bool:
        """False if the generators are freshly seeded, since to seed them so again would leave no trace."""
        devices = [torch.device("cpu"), self._device][: len(self.states)]
        with private.unobserved():
            fresh = (torch.Generator(device).manual_seed(self.seed).get_state() for device in devices)
            unmoved = all(map(torch.equal, self.states, earlier.states))
            return unmoved and not all(map(torch.equal, self.states, fresh))


def seed_generators(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` would also touch every other device."""
    torch.default_generator.manual_seed(seed)
    if _has_generator(device):
        defaults = getattr(_module(device), "default_generators", None)
        (defaults[device.index] if defaults else _module(device)).manual_seed(seed)


@contextlib.contextmanager
def rewound(device: torch.device, to: Position | None = None) -> Iterator[None]:
    """For code that is known to draw: start it from `to`, and put the generators back afterwards."""
    start = Position(device)
    try:
        (to or start).restore()
        yield
    finally:
        start.restore()


def _has_generator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _module(device: torch.device) -> ModuleType:
    return torch.get_device_module(device.type)
