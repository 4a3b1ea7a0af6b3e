"""The demo's picture."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from purepen._cli.demo.settings import Floats
from purepen._core.kinds import KINDS

ROWS, COLUMNS = 6, 12


class Record(NamedTuple):
    """One step's gradient norms at the 10th, 50th and 90th percentile, and the memory in use after it."""

    step: int
    low: float
    median: float
    high: float
    mebibytes: float


def draw(title: str, kind: str, real: Floats, generated: Floats, history: Sequence[Record]) -> bytes:
    """A PNG of the first real and generated images, the gradient norms and the memory."""
    figure = Figure(figsize=(9, 5.2), layout="constrained")
    figure.suptitle(title)
    (left, right), (norms, memory) = figure.subplots(2, 2, height_ratios=(1.15, 1))
    _sheet(left, "real", real)
    _sheet(right, "generated", generated)

    steps, low, median, high, mebibytes = np.array(history).T
    marker = "o" if len(steps) == 1 else None
    norms.fill_between(steps, low, high, alpha=0.3, linewidth=0, label="10th to 90th percentile")
    norms.plot(steps, median, linewidth=1, marker=marker, label="median")
    if target := KINDS[kind].target:
        norms.axhline(target, color="black", linestyle="--", linewidth=0.8, label="target")
    norms.set(title="the critic's gradient norms", xlabel="step", ylim=(0, None))
    norms.legend(frameon=False, fontsize="small")
    memory.plot(steps, mebibytes, marker=marker)
    memory.set(title="memory in use", xlabel="step", ylabel="MiB", ylim=(0, 1.3 * mebibytes.max()))
    for axes in (norms, memory):
        axes.spines[["top", "right"]].set_visible(False)

    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    return content.getvalue()


def _sheet(axes: Axes, title: str, images: Floats) -> None:
    cells = np.pad(images[: ROWS * COLUMNS], ((0, 0), (1, 1), (1, 1)), constant_values=-1)
    sheet = cells.reshape(ROWS, COLUMNS, 10, 10).swapaxes(1, 2).reshape(ROWS * 10, COLUMNS * 10)
    axes.imshow(sheet, cmap="gray_r", vmin=-1, vmax=1, interpolation="bilinear")
    axes.set_title(title)
    axes.set_axis_off()
