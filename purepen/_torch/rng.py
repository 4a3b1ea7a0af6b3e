"""Control of the global generators, from which a critic's dropout draws."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from purepen._torch.arrays import key_as_int


class State:
    """The generators of the host and of `device`, as they are now."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host = torch.get_rng_state()
        self._accelerator = _module(device).get_rng_state(device) if _has_generator(device) else None

    def restore(self) -> None:
        torch.set_rng_state(self._host)
        if self._accelerator is not None:
            _set_device_state(self._device, self._accelerator)


@contextlib.contextmanager
def forked(device: torch.device) -> Iterator[None]:
    state = State(device)
    try:
        yield
    finally:
        state.restore()


@contextlib.contextmanager
def seeded(key: Any, device: torch.device) -> Iterator[None]:
    """Seed from `key` for the block. `torch.manual_seed` would also touch every other device."""
    seed = key_as_int(key) % 2**64
    seed ^= seed >> 32  # the host's generator reads only the low half
    with forked(device):
        torch.default_generator.manual_seed(seed)
        if _has_generator(device):
            _set_device_state(device, torch.Generator(device).manual_seed(seed).get_state())
        yield


def _has_generator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _module(device: torch.device) -> Any:
    return torch.get_device_module(device.type)


def _set_device_state(device: torch.device, state: Tensor) -> None:
    _module(device).set_rng_state(state, device)
