"""Test, time and train on a GPU, most important first, and write a Markdown report along the way."""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
GRACE = 15
"""Seconds that an interrupted part has to say how far it got. xdist waits ten for its workers."""
MINUTES_EACH, MINUTES_AT_MOST = 2.9, 9
ORACLES, PROPERTIES, PLATFORMS = "tests/properties/test_oracles.py", "tests/properties", "tests/platforms"
KERNELS = "tests/torch/rules/attention/test_fused.py"

ONE_THREAD = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
"""For each test worker."""

DESCRIBE = """
import platform, sys, jax, torch
device = sys.argv[1]
if device == "cuda" and not torch.cuda.is_available():
    sys.exit("torch sees no GPU")
jax.devices(device)
chip = torch.cuda.get_device_name() if device == "cuda" else "No GPU: a rehearsal on the CPU"
print(f"{chip}, Python {platform.python_version()}, torch {torch.__version__}, JAX {jax.__version__}")
"""


class Part(NamedTuple):
    """`commands` follow `python -m`. `reserve` is the share of the time that earlier parts must leave it."""

    title: str
    commands: list[list[str]]
    reserve: float
    prints_markdown: bool = False


def parts(device: str, out: Path) -> dict[str, Part]:
    # Workers share the card. Each holds under 2 GiB of it, and spends its time compiling on the host.
    workers = str(min(os.cpu_count() or 1, 16))
    pytest = ["pytest", "--device", device, "-q", "-n", workers, "--dist", "load", "--tb", "short"]
    pytest += ["--show-capture", "no", "-rfEs"]
    properties = [[*pytest, ORACLES], [*pytest, PROPERTIES, "--ignore", ORACLES]]
    tests = [
        [*pytest, PLATFORMS, KERNELS],
        [*pytest, "--ignore", PROPERTIES, "--ignore", PLATFORMS, "--ignore", KERNELS],
    ]
    bench = ["bench", "--device", device, "--seconds", "0.3", "--sections"]
    attention = [*bench, "attention"]
    sizes = [[*bench, "full-size", "--no-compile"], [*bench, "full-size", "--workloads", "full-imitation"]]
    demo = ["purepen", "demo", "--device", device, "--steps", "300", "--backend"]
    return {
        "properties": Part("torch against JAX, by Hypothesis", properties, 0),
        "tests": Part("The CUDA tests, and then the rest", tests, 0.3),
        "attention": Part(
            "The kernel for attention's second derivative", [attention], 0.1, prints_markdown=True
        ),
        "bench": Part("Benchmark", sizes, 0.2, prints_markdown=True),
        "demo": Part("Demo", [[*demo, name, "--out", str(out / name)] for name in ("torch", "jax")], 0.08),
    }


def run(command: list[str], log: Path, seconds: float, environment: dict[str, str]) -> str:
    """Append the command's output to `log`, and say how it ended."""
    if seconds <= GRACE:
        return "OUT OF TIME"
    with log.open("ab") as sink:
        process = subprocess.Popen(
            [sys.executable, "-m", *command],
            cwd=ROOT,
            env=environment | {"PYTEST_PLUGINS": "bench.failures"},
            stdin=subprocess.DEVNULL,
            stdout=sink,
            stderr=sink,
            start_new_session=True,
        )
        try:
            return "FAILED" if process.wait(seconds - GRACE) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
            return "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
            process.wait()


def excerpt(log: Path, part: Part) -> str:
    lines = log.read_text(errors="replace").splitlines()
    if part.prints_markdown:
        return "\n".join(lines)
    shown = [line[:200] for line in lines if line.strip() and not re.search(r"%[]|]", line)]
    return "\n".join(["```text", *shown[-80:], "```"])


def main() -> int:
    names = list(parts("cpu", ROOT))
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is a rehearsal")
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--minutes", type=float, help="for all parts together (default: 2.9 each, up to 9)")
    parser.add_argument("--out", type=Path, default=ROOT / "out", help="the folder for the report and logs")
    options = parser.parse_args()
    minutes = options.minutes or min(MINUTES_EACH * len(options.parts), MINUTES_AT_MOST)
    seconds, out = 60 * minutes, options.out.resolve()
    deadline = time.monotonic() + seconds

    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, "PYTHONPATH": path}
    environment["PYTHONUNBUFFERED"] = "1"
    hardware = subprocess.run(
        [sys.executable, "-c", DESCRIBE, options.device], env=environment, capture_output=True, text=True
    )
    if hardware.returncode:
        reason = hardware.stderr.strip().rpartition("\n")[2]
        parser.error(f"both frameworks need a GPU, but: {reason}. Rehearse without one: DEVICE=cpu.")

    out.mkdir(parents=True, exist_ok=True)
    report, verdicts = out / "gpu-report.md", []
    report.write_text(f"# GPU report\n\n{hardware.stdout}")
    chosen = {name: part for name, part in parts(options.device, out).items() if name in options.parts}
    for name, part in list(chosen.items()):
        del chosen[name]
        start, log = time.monotonic(), out / f"{name}.log"
        end = deadline - seconds * sum(later.reserve for later in chosen.values())
        log.write_text("")
        threads = ONE_THREAD if part.commands[0][0] == "pytest" else {}
        with report.open("a") as page:
            print(f"\n## {part.title}\n", file=page, flush=True)
            ends = {
                run(command, log, end - time.monotonic(), environment | threads) for command in part.commands
            }
            verdicts.append(verdict := min(ends))  # capitals first
            summary = f"{verdict} after {time.monotonic() - start:.0f} s"
            print(f"**{summary}.** The whole output is in `{log.name}`.\n\n{excerpt(log, part)}", file=page)
        print(f"{name}: {summary}", flush=True)
    print(f"Wrote {report}")
    return int(set(verdicts) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
