"""The time of ten times the work, on critics so small that nothing hides our own."""

import functools

import torch
from torch import Tensor, nn

import purepen
from bench.harness import Ratio, Settings, print_table
from purepen._cli.measure import Step


class Gain(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.gain).relu() + 0.1


def _deep(device: torch.device, times: int, *, inputs: int) -> Step:
    """With enough `inputs` the passes merge."""
    layers = [nn.Linear(inputs, 8), *(Gain() for _ in range(100 * times)), nn.Linear(8, 1)]
    critic, (real, fake) = nn.Sequential(*layers).to(device), torch.randn(2, 8, inputs, device=device)
    return lambda: purepen.critic_loss(critic, None, real, fake, kind="r1")[0].backward()


def _in_chunks(device: torch.device, times: int, *, detach: bool) -> Step:
    critic = nn.Sequential(nn.Linear(1024, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)
    x = torch.randn(400 * times, 1024, device=device, requires_grad=True)
    return lambda: purepen.penalty(critic, None, x, kind="r1", chunk_size=8, detach=detach).backward()


CASES = {
    "100 layers": functools.partial(_deep, inputs=8),
    "100 layers, with the passes merged": functools.partial(_deep, inputs=4096),
    "50 chunks": functools.partial(_in_chunks, detach=True),
    "50 chunks, with `detach=False`": functools.partial(_in_chunks, detach=False),
}


def run(settings: Settings) -> None:
    rows = []
    for name, make in CASES.items():
        times = settings.time({"once": make(settings.device, 1), "ten": make(settings.device, 10)})
        rows.append({"from": name, "time for ten times as many": Ratio.of(times["ten"], times["once"])})
    print_table("Growth", rows)
