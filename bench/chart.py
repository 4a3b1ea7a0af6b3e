"""The README's chart."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from bench.harness import Ratio

SERIES = {"vmap(grad)": "#b8b8b8", "purepen": "#1f6fb2", "compile=True": "#e08a1e"}
CURVES = {
    "textbook": ("hand-written", "#555555", "-"),
    "purepen": ("purepen", "#1f6fb2", "-"),
    "ordinary step": ("a step with no penalty", "#1f6fb2", ":"),
    "with checkpoints": ("purepen, with checkpoints", "#e08a1e", "-"),
    "ordinary step, with checkpoints": ("no penalty, with checkpoints", "#e08a1e", ":"),
}


def draw(speeds: dict[str, dict[str, Ratio]], hardware: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    for offset, (contender, colour) in enumerate(SERIES.items(), -1):
        ratios = [speed[contender] for speed in speeds.values()]
        spread = [[r.median - r.low for r in ratios], [r.high - r.median for r in ratios]]
        places = [index + 0.27 * offset for index in range(len(ratios))]
        axes.bar(
            places,
            [r.median for r in ratios],
            0.27,
            yerr=spread,
            color=colour,
            label=contender,
            ecolor="#555555",
        )
    axes.axhline(1, color="black", linewidth=1, label="hand-written")
    axes.set_xticks(range(len(speeds)), list(speeds))
    axes.set_ylabel("speed (higher is better)")
    axes.set_title(f"WGAN-GP value and gradients against the hand-written penalty\n{hardware}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def draw_memory(tokens: Sequence[int], peaks: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    for contender, (label, colour, line) in CURVES.items():
        mib = peaks[contender]
        axes.loglog(tokens, mib, line, marker="o", color=colour, label=f"{label}: {mib[-1]:,.0f} MiB")
    axes.set_xticks(tokens, [f"{count:,}" for count in tokens])
    axes.set_yticks([10, 100, 1000], ["10", "100", "1,000"])
    axes.minorticks_off()
    axes.set(xlabel="tokens", ylabel="peak MiB (lower is better)")
    axes.set_title("R1's value and gradients on a transformer of eight blocks, on a CPU", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, title=f"at {tokens[-1]:,} tokens")
    figure.savefig(path, dpi=110)
