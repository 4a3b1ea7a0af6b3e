"""Run the benchmark and print its tables in Markdown."""

import argparse
import os
import platform
import tempfile
import warnings
from pathlib import Path

import jax
import torch

from bench import (
    attention,
    chart,
    checkpoints,
    compile_time,
    counts,
    force_field,
    growth,
    leak,
    penalty,
    sharded,
    sizes,
    steps,
    training,
    transformer,
)
from bench.harness import WORKLOADS, Settings

OTHERS = {
    "compile-time": compile_time.run,
    "counts": counts.run,
    "growth": growth.run,
    "checkpoints": checkpoints.r1,
    "approx-r1": checkpoints.approx_r1,
    "bfloat16": sizes.bfloat16,
    "jax-critic": penalty.jax_critic,
    "critic-loss": training.critic_loss,
    "gradient-loss": training.gradient_loss,
    "force-field": force_field.run,
    "chunks": training.chunks,
    "per-sample": training.per_sample,
    "fsdp": sharded.run,
    "leak": leak.run,
}
FOR_A_GPU = {"full-size": sizes.run, "attention": attention.run}
"""The sections that a CPU only rehearses."""


def main() -> None:
    sections = ["penalty", "published", "transformer", *OTHERS, *FOR_A_GPU]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--sections", nargs="+", choices=sections, help="default: all, less the last two on a CPU"
    )
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=5, help="of timing for each row")
    parser.add_argument("--steps", type=int, default=5000, help="of the leak section")
    parser.add_argument("--no-compile", action="store_true", help="leave out every compiled column")
    parser.add_argument("--chart", type=Path, help="where to draw the penalty and published sections")
    parser.add_argument("--curve", type=Path, help="where to draw the transformer section's memory")
    options = parser.parse_args()
    options.sections = options.sections or (
        sections if options.device == "cuda" else ["penalty", "published", "transformer", *OTHERS]
    )
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no GPU")

    # Full float32 on both sides, so that results can be compared; and the two frameworks share the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    torch.backends.cudnn.allow_tf32 = False
    jax.config.update("jax_default_matmul_precision", "highest")
    warnings.filterwarnings("ignore", "The critic uses batch norm|Attempting to run cuBLAS")
    warnings.filterwarnings("error", "compile=")  # or a compiled column could time uncompiled code
    settings = Settings(
        torch.device(options.device),
        options.seconds,
        options.workloads,
        options.steps,
        not options.no_compile,
    )
    hardware = _hardware(settings.device)
    print(f"{hardware}\nRatios: the median of the interleaved rounds, with the quartiles.", flush=True)
    speeds: steps.Speeds = {}
    if "penalty" in options.sections:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # so that compile times are cold
            speeds |= penalty.run(settings)
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]
    if "published" in options.sections:
        speeds |= steps.run(settings)
    if options.chart and speeds:
        chart.draw(speeds, hardware, options.chart)
    if "transformer" in options.sections:
        peaks = transformer.run(settings)
        if options.curve:
            chart.draw_memory(transformer.TOKENS, peaks, options.curve)
    for name, section in (OTHERS | FOR_A_GPU).items():
        if name in options.sections:
            section(settings)


def _hardware(device: torch.device) -> str:
    cpu = getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name", platform.machine())
    chip = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{cpu}, {torch.get_num_threads()} threads"
    )
    return f"{chip}, torch {torch.__version__}, JAX {jax.__version__}"


if __name__ == "__main__":
    main()
