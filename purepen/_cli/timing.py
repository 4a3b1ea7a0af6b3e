"""Time steps against each other, in any framework."""

import random
import time
from collections.abc import Callable, Mapping

Step = Callable[[], object]


def in_rounds(
    steps: Mapping[str, Step], *, wait: Step, seconds: float, least_rounds: int
) -> dict[str, list[float]]:
    """Each step's seconds in each round. A round runs every step, in an order of its own.

    Steps are warmed up first. Quick ones are repeated within a round, as they would be in a training loop.
    `wait` returns once the device has finished.
    """
    repeats = {}
    for name, step in steps.items():
        step()
        repeats[name] = max(1, round(0.02 / timed(step, 1, wait)))
    times: dict[str, list[float]] = {name: [] for name in steps}
    order, shuffler, deadline = list(steps), random.Random(0), time.perf_counter() + seconds
    while len(times[order[0]]) < least_rounds or time.perf_counter() < deadline:
        shuffler.shuffle(order)
        for name in order:
            times[name].append(timed(steps[name], repeats[name], wait))
    return times


def timed(step: Step, repeats: int, wait: Step) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) / repeats
