"""A rank's memory under FSDP2, with two gloo processes on the CPU."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.multiprocessing.spawn import spawn

import purepen
from bench.harness import Settings, Workload, check_agreement, print_table
from purepen._cli.measure import peak_bytes, textbook_penalty

UNITS, WIDTH, RANKS = 20, 512, 2


def run(settings: Settings) -> None:
    with tempfile.TemporaryDirectory() as folder:
        spawn(_rank, (Path(folder) / "rendezvous",), RANKS)


def _rank(rank: int, rendezvous: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rendezvous.as_uri(), world_size=RANKS, rank=rank)
    torch.manual_seed(0)
    critic = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(UNITS)))
    for weight in list(critic.parameters())[::2]:
        nn.init.orthogonal_(weight)
    x = torch.randn(4, WIDTH)
    work, size = Workload(critic, x, x, x, ()), sum(parameter.nbytes for parameter in critic.parameters())
    expected = work.step(lambda: textbook_penalty(critic, x, x, x[:, 0], purepen.Kind.named("r1")))()

    mesh = init_device_mesh("cpu", (RANKS,))
    for part in (*critic, critic):
        fully_shard(part, mesh=mesh)
    steps = {
        "purepen": work.step(lambda: purepen.penalty(critic, None, x, kind="r1")),
        "ordinary step": work.step(lambda: critic(x).sum()),
    }
    value, *shards = steps["purepen"]()
    found = [value, *(shard.full_tensor() for shard in shards)]  # type: ignore[attr-defined]
    check_agreement("FSDP2", {"the textbook in one process": expected, "purepen": found})
    row = {name: f"{peak_bytes(step, 'cpu') / size:.2f}" for name, step in steps.items()}
    if rank == 0:
        print_table(
            f"FSDP2, {UNITS} units on {RANKS} ranks: a rank's peak over the whole critic's size", [row]
        )
    dist.destroy_process_group()
