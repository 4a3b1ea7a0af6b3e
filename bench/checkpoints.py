"""The host's time through many checkpoints, whose blocks are so small that nothing hides it."""

import torch
from torch import Tensor

import purepen
from bench.critics import Transformer
from bench.harness import Ratio, Settings, Workload, check_agreement, milliseconds, print_table
from bench.jobs import JOBS

BLOCKS = 30
THROUGH = f"through {BLOCKS} tiny checkpointed blocks"


def _workload(device: torch.device) -> Workload:
    torch.manual_seed(0)
    critic = Transformer(8, 24, 2, BLOCKS, checkpoints=True).to(device)
    real, fake = torch.randn(2, 2, 8, 8, device=device)
    return Workload(critic, real, fake, torch.rand(2, device=device), ())


def r1(settings: Settings) -> None:
    work = _workload(settings.device)
    steps = {"by hand": JOBS["R1"].by_hand(work), "purepen": JOBS["R1"].ours(work)}
    check_agreement(f"R1 {THROUGH}", {contender: step() for contender, step in steps.items()})
    times = settings.time({**steps, "ordinary": work.step(lambda: work.critic(work.real).sum())})
    costs = {contender: Ratio.of(times[contender], times["ordinary"]) for contender in steps}
    row = {"an ordinary step": milliseconds(times["ordinary"]), **costs}
    print_table(f"R1 {THROUGH}, in ordinary steps", [row])


def approx_r1(settings: Settings) -> None:
    work, kind = _workload(settings.device), purepen.Kind.named("approx-r1")
    critic, x, noise, scale = work.critic, work.real, torch.randn_like(work.real), kind.noise_scale

    def by_hand() -> Tensor:
        return ((critic(x + scale * noise) - critic(x)) / scale).square().mean()

    steps = {
        "by hand": work.step(by_hand),
        "speed": work.step(lambda: purepen.penalty(critic, None, x, kind=kind, noise=noise)),
    }
    check_agreement(f"approx-r1 {THROUGH}", {contender: step() for contender, step in steps.items()})
    print_table(f"approx-r1 {THROUGH}, against by hand", [settings.speeds(steps)])
