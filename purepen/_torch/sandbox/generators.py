"""The generators that a critic draws from. All threads share them, so none is touched needlessly."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from purepen._core.options import Key
from purepen._torch import arrays as xp
from purepen._torch.positions import Position, seed_generators
from purepen._torch.sandbox.restart import Need, Restart


class Fork:
    """What to put back at the end of `Generators.forked`."""

    def __init__(self, device: torch.device) -> None:
        self.start, self.drew = Position(device), False
        self.others: dict[torch.Generator, Tensor] = {}


class Generators:
    """Seeds from `key` when the critic is first about to draw, and `close` puts the generators back.

    Until then a key on the device need not be read, and other threads draw undisturbed.
    """

    def __init__(self, key: Key, device: torch.device) -> None:
        # A CUDA graph's replays draw from the generator that was captured.
        self._is_captured = xp.is_capturing(device)
        unusable = self._is_captured or (isinstance(key, Tensor) and key.is_meta)
        self._key, self.device = None if unusable else key, device
        self._start = None if self._key is None else Position(device)
        self._seed: int | None = None
        self._forks: list[Fork] = []
        self.draws = 0

    def before_draw(self, generator: torch.Generator | None = None) -> None:
        self.draws += 1
        if generator is not None and generator is not torch.default_generator:
            for fork in self._forks:
                fork.others.setdefault(generator, generator.get_state())
            if generator.device.type == "cpu":
                return
        if self._start is None and not self._is_captured:
            self._start = Position(self.device)
        elif self._start is not None and self._key is not None and self._seed is None:
            if not Position(self.device).is_unused_since(self._start):
                raise Restart(Need.EARLY_SEED)
            self.seed()
        for fork in self._forks:
            fork.drew = True

    def seed(self) -> None:
        if self._key is None:
            return
        seed = xp.key_as_int(self._key) % 2**64
        self._seed = seed = seed ^ seed >> 32  # the host's generator reads only the low half
        seed_generators(seed, self.device)
        for fork in self._forks:
            fork.start = Position(self.device)

    @property
    def was_overruled(self) -> bool:
        """Whether the critic put back a state from before the seed, or seeded again."""
        return self._seed is not None and torch.initial_seed() != self._seed

    def close(self) -> None:
        if self._key is None or self._start is None:
            return
        for fork in self._forks:  # one that an interrupt left open must not put the seeded state back later
            fork.drew = False
        if self._seed is not None or torch.initial_seed() != self._start.seed:
            self._start.restore()

    def rewind(self) -> None:
        """Before the call starts again, so that it draws what it would have drawn."""
        if self.draws and self._start is not None:
            self._start.restore()

    @contextlib.contextmanager
    def forked(self) -> Iterator[None]:
        """What the critic draws in the block, it will draw again after it."""
        fork = Fork(self.device)
        try:
            self._forks.append(fork)
            yield
        finally:
            if fork.drew:
                fork.start.restore()
            for generator, state in fork.others.items():
                generator.set_state(state)
            self._forks = [other for other in self._forks if other is not fork]
