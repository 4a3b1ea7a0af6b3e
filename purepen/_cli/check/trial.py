"""A critic of either framework, with random data that it accepts."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from purepen._cli.check.loading import explain
from purepen._cli.check.results import Result, Subject
from purepen._cli.check.scores import checked_path, pick
from purepen._cli.timing import Step
from purepen._cli.usage import CommandError
from purepen._core.arrays import Array, Tree
from purepen._core.frameworks import Framework
from purepen._core.options import Function


class Costs(NamedTuple):
    """Each contender's step, which computes a penalty and its gradient, and the memory that it needs."""

    steps: dict[str, Step]
    peak_bytes: dict[str, int]
    textbook_error: str | None


class Critic(Protocol):
    """What the stages need of a framework. `fn` and `params` are purepen's first two arguments."""

    framework: Framework
    name: str
    fn: Function
    params: Tree

    def array(self, values: np.ndarray) -> Array:
        """The values as an array on the critic's device and, if they are floats, in its dtype."""

    def first_call(self, x: Array, args: tuple[Array, ...], kwargs: dict[str, Array]) -> Tree:
        """The critic's output. This builds what is built lazily, and may add to `kwargs`."""

    def sizes(self) -> list[int]:
        """The number of elements in each of the critic's parameters."""

    def is_training(self) -> bool | None: ...

    def not_finite(self, gradients: Tree) -> list[str]:
        """The names of those gradients."""

    def merging(self, trial: "Trial") -> Result: ...

    def costs(self, trial: "Trial") -> Costs: ...

    def wait(self) -> None:
        """Until the device has finished the steps that it was given."""


class Trial(NamedTuple):
    critic: Critic
    real: Array
    fake: Array
    kind: str
    args: tuple[Array, ...]
    kwargs: Mapping[str, Array]
    score: str | None

    @property
    def options(self) -> dict[str, Tree]:
        """The options that say how the critic is called."""
        score = None if self.score is None else self._scores
        return {"args": self.args, "kwargs": self.kwargs, "score": score}

    def _scores(self, output: Tree) -> Tree:
        found = pick(self.score, output)
        return found[0] if len(found) == 1 else found

    def call(self, function: Function, *data: Array, **options: object) -> Tree:
        """Call one of purepen's functions on the critic, by default with all of the data."""
        options = {"kind": self.kind, "key": 0, **self.options, **options}
        return function(self.critic.fn, self.critic.params, *(data or (self.real, self.fake)), **options)

    def take(self, rows: list[int]) -> "Trial":
        index = self.critic.array(np.array(rows))
        return self._replace(
            real=self.real[index],
            fake=self.fake[index],
            args=tuple(array[index] for array in self.args),
            kwargs={name: array[index] for name, array in self.kwargs.items()},
        )


def prepare(critic: Critic, subject: Subject) -> Trial:
    """Draw the data from U[0, 1], and call the critic once."""
    shape, generator = subject.shape, np.random.default_rng(0)
    try:
        real, fake = (critic.array(generator.random(shape, np.float32)) for _ in range(2))
        drawn = [(given.keyword, critic.array(given.draw(generator, shape[0]))) for given in subject.inputs]
    except (MemoryError, RuntimeError, ValueError) as error:
        raise CommandError(f"cannot make data of shape {shape}: {explain(error)}") from None
    args = tuple(array for keyword, array in drawn if keyword is None)
    kwargs = {keyword: array for keyword, array in drawn if keyword is not None}
    try:
        output = critic.first_call(real, args, kwargs)
    except Exception as error:
        given = " ".join(["with", *map(str, subject.inputs)]) if subject.inputs else "alone"
        raise CommandError(
            f"the critic rejects an input of shape {shape} {given}: {explain(error)} --shape starts with the "
            "batch size. Give further arrays with --labels, --one-hot or --input; any other argument needs a "
            "wrapper that supplies it."
        ) from None
    if not critic.sizes():
        raise CommandError(f"{critic.name} has no parameters, so there is nothing to penalise.")
    return Trial(
        critic, real, fake, subject.kind, args, kwargs, checked_path(subject.score, output, shape[0])
    )
