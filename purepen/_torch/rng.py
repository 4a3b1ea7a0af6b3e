"""Control of the global generators, from which a critic's dropout draws.

Seeding and saving are put off until the critic is about to draw. For one that never does, a call neither
touches the generators nor reads a key from the device, so it can be captured in a CUDA graph.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch

from purepen._torch import arrays as xp


class State:
    """The generators of the host and of `device`, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host = torch.get_rng_state()
        self._accelerator = _module(device).get_rng_state(device) if _has_generator(device) else None

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        if self._accelerator is not None:
            _module(self._device).set_rng_state(self._accelerator, self._device)


class Fork:
    """A point in the generators' streams to come back to. With a `key`, they are seeded from it there."""

    def __init__(self, device: torch.device, key: Any = None) -> None:
        self.device, self.key = device, key
        self.state: State | None = None

    def start(self) -> None:
        if self.state is None:
            self.state = State(self.device)
            if self.key is not None:
                _seed(self.key, self.device)

    def rewind(self) -> None:
        if self.state is not None:
            self.state.restore()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        token = _forks.set((*_forks.get(), self))
        try:
            yield
        finally:
            _forks.reset(token)


_forks: contextvars.ContextVar[tuple[Fork, ...]] = contextvars.ContextVar("forks", default=())


def is_waiting() -> bool:
    """Whether `before_draw` has anything to do."""
    forks = _forks.get()
    return bool(forks) and forks[-1].state is None


def before_draw() -> None:
    for fork in _forks.get():
        fork.start()


@contextlib.contextmanager
def forked(device: torch.device, key: Any = None) -> Iterator[None]:
    """The block's draws, made from `key` if there is one, leave the generators as they were."""
    fork = Fork(device, key)
    try:
        with fork.listening():
            yield
    finally:
        fork.rewind()


def _seed(key: Any, device: torch.device) -> None:
    """`torch.manual_seed` would also touch every other device."""
    if device.type == "meta":
        return
    seed = xp.key_as_int(key) % 2**64
    seed ^= seed >> 32  # the host's generator reads only the low half
    torch.default_generator.manual_seed(seed)
    if _has_generator(device):
        generators = getattr(_module(device), "default_generators", None)
        (generators[device.index] if generators else _module(device)).manual_seed(seed)


def _has_generator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _module(device: torch.device) -> Any:
    return torch.get_device_module(device.type)
