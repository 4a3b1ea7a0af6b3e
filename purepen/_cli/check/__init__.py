"""Try the penalty on your own torch critic: is it right, and what does it cost?"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from purepen._cli.check.results import STAGES, Result, Subject, as_json, as_text, has_findings
from purepen._cli.usage import CommandError, add_kind, whole_number
from purepen._core.errors import require_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TARGET --shape SHAPE [--kind KIND] [--device DEVICE] [--seconds N] [--json]"
    parser.epilog = "Exit status: 0 when all is well, 1 on a finding, 2 on bad usage."
    add = parser.add_argument
    add(
        "target",
        metavar="TARGET",
        help="path/to/model.py:name or package.module:name. The name is an nn.Module, or a class or function "
        "that makes one without arguments",
    )
    add("--shape", nargs="+", required=True, help="of the input, batch first: 8,3,32,32 or 8x3x32x32")
    add_kind(parser)
    add("--device", default="cpu", help="such as cpu, cuda or cuda:1 (default: %(default)s)")
    add(
        "--seconds",
        type=whole_number(1, 10**6),
        default=55,
        metavar="N",
        help="report what is known after this long (default: %(default)s)",
    )
    add("--json", action="store_true", help="print one JSON object instead of text")
    parser.set_defaults(run=_run)


def parse_shape(text: str) -> tuple[int, ...]:
    """Read a shape however it is commonly typed.

    >>> parse_shape("8x3x32x32") == parse_shape("(8, 3, 32, 32)") == parse_shape("8 3 32 32")
    True
    """
    sizes = re.split(r"\s*[,xX×]\s*|\s+", text.removeprefix("torch.Size").strip("()[], \t"))
    if not all(size.isdecimal() and 0 < int(size) < 2**31 for size in sizes):
        raise CommandError(f"--shape needs positive sizes, batch first, as in 8,3,32,32; got {text!r}.")
    return tuple(map(int, sizes))


def _run(options: argparse.Namespace) -> int:
    subject = Subject(options.target, parse_shape(" ".join(options.shape)), options.kind, options.device)
    require_extra("demo", "purepen check", "torch")
    try:
        results = _examine(subject, options.seconds)
    except CommandError as error:
        if options.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        raise
    print((as_json if options.json else as_text)(subject, results))
    return int(has_findings(results))


def _examine(subject: Subject, seconds: int) -> dict[str, Result]:
    """Run the stages in another process, where the user's code may print, hang or crash."""
    with tempfile.TemporaryDirectory() as folder:
        journal, log = Path(folder, "journal"), Path(folder, "log")
        journal.touch()
        command = [sys.executable, "-m", f"{__name__}.worker", json.dumps(subject), str(journal)]
        with log.open("wb") as sink:
            try:
                status = subprocess.run(
                    command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink, timeout=seconds
                ).returncode
            except subprocess.TimeoutExpired:
                unfinished = Result(
                    "skipped", f"did not finish in {seconds} s; raise --seconds, or shrink --shape"
                )
            else:
                last_words = log.read_text(errors="replace").strip().rpartition("\n")[2][:200]
                ending = f"signal {-status}" if status < 0 else f"status {status}"
                unfinished = Result("finding", f"ended Python with {ending}. {last_words}".strip())
        return read_journal(journal.read_text(), unfinished)


def read_journal(text: str, unfinished: Result) -> dict[str, Result]:
    """A result for every stage. The one that was under way when the worker stopped gets `unfinished`."""
    entries = dict(json.loads(line) for line in text.split("\n")[:-1])
    if "error" in entries:
        raise CommandError(entries["error"])
    if "critic" not in entries:
        raise CommandError(f"loading and calling the critic {unfinished.summary}")
    if "penalty" not in entries and unfinished.status == "skipped":
        raise CommandError(f"the penalty {unfinished.summary}")
    results = {stage: Result(*entries[stage]) for stage in STAGES if stage in entries}
    for number, stage in enumerate([stage for stage in STAGES if stage not in results]):
        results[stage] = Result("skipped", "did not run") if number else unfinished
    return results
