"""R1 on a long transformer: memory against an ordinary step, and speed against the textbook."""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import purepen
from bench.harness import Ratio, Settings, Workload, check_agreement, distance, print_table
from purepen._cli.measure import interleaved, peak_bytes, textbook_penalty

TOKENS = (512, 1024, 2048, 4096)


class Block(nn.Module):
    def __init__(self, w: int) -> None:
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(w), nn.Linear(w, 3 * w), nn.Linear(w, w)
        self.mlp = nn.Sequential(nn.LayerNorm(w), nn.Linear(w, 4 * w), nn.GELU(), nn.Linear(4 * w, w))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LongTransformer(nn.Module):
    def __init__(self, *, checkpoints: bool, w: int = 128, depth: int = 8) -> None:
        super().__init__()
        self.embed, self.head, self.checkpoints = nn.Linear(16, w), nn.Linear(w, 1), checkpoints
        self.blocks = nn.ModuleList(Block(w) for _ in range(depth))

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return self.head(x).mean(1)


def _steps(tokens: int, device: torch.device) -> dict[str, Callable[[], list[Tensor]]]:
    def step(loss: Callable[[nn.Module, Tensor], Tensor], checkpoints: bool) -> Callable[[], list[Tensor]]:
        torch.manual_seed(0)
        critic, x = (
            LongTransformer(checkpoints=checkpoints).to(device),
            torch.randn(1, tokens, 16, device=device),
        )
        return Workload(critic, x, x, x, ()).step(lambda: loss(critic, x))

    def ours(critic: nn.Module, x: Tensor) -> Tensor:
        return purepen.penalty(critic, None, x, kind="r1")

    return {
        "textbook": step(
            lambda critic, x: textbook_penalty(critic, x, x, x[:, 0, 0], purepen.Kind.named("r1")), False
        ),
        "purepen": step(ours, False),
        "with checkpoints": step(ours, True),
        "ordinary step": step(lambda critic, x: critic(x).sum(), False),
        "ordinary step, with checkpoints": step(lambda critic, x: critic(x).sum(), True),
    }


def run(settings: Settings) -> dict[str, list[float]]:
    """Print the tables, and return each contender's peak MiB at each of `TOKENS`."""
    peaks: dict[str, list[float]] = {}
    for tokens in TOKENS:
        results: dict[str, list[Tensor]] = {}
        for name, step in (steps := _steps(tokens, settings.device)).items():
            peak = peak_bytes(lambda: results.update({name: step()}), settings.device)  # noqa: B023
            peaks.setdefault(name, []).append(peak / 2**20)
        penalties = {name: found for name, found in results.items() if "ordinary" not in name}
        check_agreement(f"{tokens} tokens", penalties)
    print_table(
        "R1 on a long transformer: peak MiB",
        (
            {"tokens": f"{n:,}"} | {name: f"{mib[i]:,.0f}" for name, mib in peaks.items()}
            for i, n in enumerate(TOKENS)
        ),
    )
    times = interleaved(
        {name: steps[name] for name in penalties}, device=settings.device, seconds=0, least_rounds=3
    )
    print_table(
        f"At {TOKENS[-1]:,} tokens, where the textbook takes {statistics.median(times['textbook']):.1f} s",
        (
            {
                "contender": name,
                "speed": Ratio.of(times["textbook"], times[name]),
                "gradient's error": f"{distance(found[1:], penalties['textbook'][1:]):.0e}",
            }
            for name, found in list(penalties.items())[1:]
        ),
    )
    return peaks
