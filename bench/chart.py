"""The README's charts."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.critics import CRITICS
from bench.harness import Ratio
from bench.published import PUBLISHED, THIN

SERIES = {"purepen": "#1f6fb2", "purepen, compile=True": "#e08a1e", "by hand, torch.compile": "#999999"}
STEP = "step speed", "step compiled", "step torch.compile"
PANELS = [
    ("Published architectures\nthe whole step, with R1 and R2", PUBLISHED, STEP),
    ("The same, so thin that Python bounds them\nthe whole step", THIN, STEP),
    ("Plain critics\nWGAN-GP alone", CRITICS, ("purepen", "compile=True", "torch.compile")),
]
"""Each panel's title, its workloads, and the column of each of `SERIES`."""
CURVES = {
    "textbook": ("hand-written", "#555555", "-"),
    "purepen": ("purepen", "#1f6fb2", "-"),
    "ordinary step": ("a step with no penalty", "#1f6fb2", ":"),
    "with checkpoints": ("purepen, with checkpoints", "#e08a1e", "-"),
    "ordinary step, with checkpoints": ("no penalty, with checkpoints", "#e08a1e", ":"),
}


def draw(speeds: dict[str, dict[str, Ratio]], hardware: str, path: Path) -> None:
    panels = [(title, [name for name in names if name in speeds], series) for title, names, series in PANELS]
    panels = [panel for panel in panels if panel[1]]
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    widths = [len(names) + 1 for _, names, _ in panels]
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False, width_ratios=widths)[0]
    for axes, (title, names, series) in zip(row, panels, strict=True):
        width = 0.76 / len(series)
        for number, (column, colour) in enumerate(zip(series, SERIES.values(), strict=True)):
            ratios = [speeds[name].get(column, Ratio(0, 0, 0)) for name in names]  # no bar if not timed
            spread = [[r.median - r.low for r in ratios], [r.high - r.median for r in ratios]]
            places = [index + width * (number - (len(series) - 1) / 2) for index in range(len(names))]
            axes.bar(places, [r.median for r in ratios], width, yerr=spread, color=colour, ecolor="#555555")
        line = axes.axhline(1, color="black", linewidth=1, label="hand-written")
        axes.set_xticks(range(len(names)), [name.removeprefix("thin-") for name in names], rotation=30)
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    row[0].set_ylabel("speed (higher is better)")
    keys = [*(Patch(color=colour, label=label) for label, colour in SERIES.items()), line]
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False, title=hardware)
    figure.savefig(path, dpi=100)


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
