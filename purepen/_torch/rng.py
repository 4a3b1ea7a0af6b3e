"""Control of the global generators, from which a critic's dropout draws."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from purepen._torch import arrays as xp

T = TypeVar("T")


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


@contextlib.contextmanager
def forked(device: torch.device) -> Iterator[None]:
    state = State(device)
    try:
        yield
    finally:
        state.restore()


class _AboutToDraw(BaseException):
    """Not an `Exception`, which the critic might catch."""


_unseeded = contextvars.ContextVar("unseeded", default=False)
is_waiting = _unseeded.get
"""Whether a call is running unseeded, and must be told before anything draws."""


def before_draw() -> None:
    if is_waiting():
        raise _AboutToDraw


def run_seeded(fn: Callable[[], T], key: Any, device: torch.device) -> T:
    """`fn()`, with the generators seeded from `key` and put back afterwards.

    Reading a key from the device waits for it, so that is left until `fn` is about to draw. `fn` then starts
    again: to seed at that moment would be too late for a critic that saves or seeds the generators itself.
    """
    if key is None or xp.is_capturing(device):  # replays draw from the generator that was captured
        return fn()
    if _is_on_device(key):
        token = _unseeded.set(True)
        try:
            with contextlib.suppress(_AboutToDraw), forked(device):
                return fn()
        finally:
            _unseeded.reset(token)
    with forked(device):
        if not (isinstance(key, Tensor) and key.is_meta):
            _seed(xp.key_as_int(key) % 2**64, device)
        return fn()


def _is_on_device(key: Any) -> bool:
    return isinstance(key, Tensor) and not key.is_cpu


def _seed(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` would also touch every other device."""
    seed ^= seed >> 32  # the host's generator reads only the low half
    torch.default_generator.manual_seed(seed)
    if _has_generator(device):
        generators = getattr(_module(device), "default_generators", None)
        (generators[device.index] if generators else _module(device)).manual_seed(seed)


def _has_generator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _module(device: torch.device) -> Any:
    return torch.get_device_module(device.type)
