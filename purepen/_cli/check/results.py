"""What `purepen check` was asked and what it found, as text or JSON."""

import json
import math
import textwrap
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

STAGES = {
    "critic": "critic",
    "penalty": "penalty",
    "norms": "gradient norms",
    "interaction": "samples",
    "merging": "backward passes",
    "cost": "time, memory",
    "oracle": "JAX oracle",
}
"""Each stage's key in the JSON and label in the text, in the order in which they run."""


class Subject(NamedTuple):
    target: str
    shape: tuple[int, ...]
    kind: str
    device: str


class Result(NamedTuple):
    status: Literal["ok", "finding", "skipped"]
    summary: str
    figures: Mapping[str, Any] = {}


def has_findings(results: Mapping[str, Result]) -> bool:
    return any(result.status == "finding" for result in results.values())


def as_text(subject: Subject, results: Mapping[str, Result]) -> str:
    lines = [f"{subject.target}: {subject.kind} at shape {subject.shape} on {subject.device}", ""]
    for stage, result in results.items():
        status = "FINDING" if result.status == "finding" else result.status
        head = f"  {STAGES[stage]:<17}{status:<9}"
        lines += textwrap.wrap(
            result.summary, 100, initial_indent=head, subsequent_indent=" " * len(head), max_lines=6
        )
    statuses = [result.status for result in results.values()]
    findings, skipped = statuses.count("finding"), statuses.count("skipped")
    verdict = f"{findings} finding{'s' * (findings > 1)}" if findings else "No findings"
    return "\n".join([*lines, "", f"{verdict}; {skipped} skipped." if skipped else f"{verdict}."])


def as_json(subject: Subject, results: Mapping[str, Result]) -> str:
    stages = {
        stage: {"status": status, "summary": summary} | {name: _finite(x) for name, x in figures.items()}
        for stage, (status, summary, figures) in results.items()
    }
    return json.dumps({"ok": not has_findings(results), **subject._asdict(), **stages}, indent=2)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
