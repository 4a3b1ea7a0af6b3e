"""Try the penalty on your own critic: is it right, and what does it cost?"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from purepen._cli.check.inputs import add_inputs, check_inputs, parse_shape
from purepen._cli.check.progress import Progress
from purepen._cli.check.results import STAGES, Result, Subject, as_json, as_text, has_findings
from purepen._cli.usage import CommandError, add_kind, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TARGET --shape SHAPE [options]"
    parser.epilog = "Exit status: 0 when all is well, 1 on a finding, 2 on bad usage."
    add = parser.add_argument
    add(
        "target",
        metavar="TARGET",
        help="path/to/model.py:name or package.module:name. The name is a model from torch, Flax or "
        "Equinox, a pair (critic_fn, params) in JAX, or a class or function that makes one without arguments",
    )
    add("--shape", nargs="+", required=True, help="of the input, batch first: 8,3,32,32 or 8x3x32x32")
    add(
        "--score",
        metavar="KEY",
        help="where the scores are in a dict or tuple that the critic returns: logits, 0, heads.1, or all",
    )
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
    add_inputs(parser)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    shape, inputs = parse_shape(" ".join(options.shape)), tuple(options.inputs)
    check_inputs(inputs, shape[0])
    subject = Subject(options.target, shape, options.kind, options.device, inputs, options.score)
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
        with (
            log.open("wb") as sink,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink) as worker,
        ):
            try:
                status = _watch(worker, journal, seconds)
            finally:
                worker.kill()
        if status is None:
            unfinished = Result(
                "skipped", f"did not finish in {seconds} s; raise --seconds, or shrink --shape"
            )
        else:
            last_words = log.read_text(errors="replace").strip().rpartition("\n")[2][:200]
            ending = f"signal {-status}" if status < 0 else f"status {status}"
            unfinished = Result("finding", f"ended Python with {ending}. {last_words}".strip())
        return read_journal(journal.read_text(), unfinished)


def _watch(worker: "subprocess.Popen[bytes]", journal: Path, seconds: int) -> int | None:
    """Wait for the worker, and return its exit status, or None if time runs out."""
    start = time.monotonic()
    with contextlib.closing(Progress(sys.stderr, seconds)) as progress:
        while (elapsed := time.monotonic() - start) < seconds:
            done = _entries(journal.read_text())
            if stage := next((stage for stage in STAGES if stage not in done), None):
                progress.show(stage, elapsed)
            with contextlib.suppress(subprocess.TimeoutExpired):
                return worker.wait(0.1)
    return None


def _entries(journal: str) -> dict[str, Any]:
    """The journal's entries, less its last line, which may be unfinished."""
    return dict(json.loads(line) for line in journal.split("\n")[:-1])


def read_journal(text: str, unfinished: Result) -> dict[str, Result]:
    """A result for every stage. The one that was under way when the worker stopped gets `unfinished`."""
    entries = _entries(text)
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
