"""Live arrays and resident memory over a long run."""

import gc
from collections.abc import Callable

import jax
import psutil
import torch

import purepen
from bench import jax_twins
from bench.harness import Settings, Workload, print_table

WARM_UP = 200


def run(settings: Settings) -> None:
    work = Workload.named("tiny", settings.device)
    optimiser = torch.optim.Adam(work.critic.parameters())

    def train(backend: str) -> None:
        optimiser.zero_grad()
        total, _ = purepen.critic_loss(work.critic, None, work.real, work.fake, weight=10.0, backend=backend)  # type: ignore[arg-type]
        total.backward()
        optimiser.step()

    steps: dict[str, Callable[[], object]] = {
        "torch": lambda: train("torch"),
        'backend="jax"': lambda: train("jax"),
        "JAX critic": jax_twins.steps(work)["JAX critic"],
    }
    rows = []
    for name, step in steps.items():
        readings = []
        for count in (WARM_UP, settings.steps // 2, settings.steps - settings.steps // 2):
            for _ in range(count):
                step()
            readings.append(_reading())
        live, resident = (", ".join(map(str, series)) for series in zip(*readings, strict=True))
        rows.append({"backend": name, "live arrays": live, "resident MiB": resident})
    print_table(f"Before, halfway through and after {settings.steps:,} steps", rows)


def _reading() -> tuple[int, int]:
    """Taken without collecting garbage, so that cycles waiting for the collector would show."""
    tensors = sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())
    return tensors + len(jax.live_arrays()), round(psutil.Process().memory_info().rss / 2**20)
