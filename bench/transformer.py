"""R1 on a long transformer: memory against an ordinary step, and speed against the textbook."""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn

import purepen
from bench.counts import attention_kernels
from bench.critics import Transformer
from bench.harness import Ratio, Settings, Workload, check_agreement, distance, print_table
from purepen._cli.measure import interleaved, peak_bytes, textbook_penalty

TOKENS, DEPTH = (512, 1024, 2048, 4096), 8


def _steps(tokens: int, device: torch.device) -> dict[str, Callable[[], list[Tensor]]]:
    def step(loss: Callable[[nn.Module, Tensor], Tensor], checkpoints: bool) -> Callable[[], list[Tensor]]:
        torch.manual_seed(0)
        critic, x = (
            Transformer(16, 128, 2, DEPTH, checkpoints=checkpoints).to(device),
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
    counts = {name: attention_kernels(step) for name, step in _steps(TOKENS[0], settings.device).items()}
    print_table(
        "Runs of torch's fused attention kernel, for each layer",
        (
            {"contender": name, "forward": f"{forward / DEPTH:g}", "backward": f"{backward / DEPTH:g}"}
            for name, (forward, backward) in list(counts.items())[1:]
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
