"""What `purepen check` was asked and what it found, as text or JSON."""

import json
import math
import textwrap
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from purepen._cli.check.inputs import Input

STAGES = {
    "critic": "critic",
    "penalty": "penalty",
    "norms": "gradient norms",
    "interaction": "samples",
    "merging": "backward passes",
    "cost": "time, memory",
    "oracle": "{} oracle",
}
"""Each stage's key in the JSON and label in the text, in the order in which they run."""
ORACLES = {"torch": "JAX", "jax": "torch"}
"""The oracle's name, by the critic's framework."""


class Subject(NamedTuple):
    target: str
    shape: tuple[int, ...]
    kind: str
    device: str
    inputs: tuple[Input, ...] = ()
    score: str | None = None

    @staticmethod
    def from_json(text: str) -> "Subject":
        target, shape, kind, device, inputs, score = json.loads(text)
        inputs = tuple(Input(flag, keyword, tuple(sizes)) for flag, keyword, sizes in inputs)
        return Subject(target, tuple(shape), kind, device, inputs, score)


class Result(NamedTuple):
    status: Literal["ok", "finding", "skipped"]
    summary: str
    figures: Mapping[str, Any] = {}


def has_findings(results: Mapping[str, Result]) -> bool:
    return any(result.status == "finding" for result in results.values())


def as_text(subject: Subject, results: Mapping[str, Result]) -> str:
    lines = [f"{subject.target}: {subject.kind} at shape {subject.shape} on {subject.device}", ""]
    oracle = ORACLES[results["critic"].figures.get("framework", "torch")]
    for stage, result in results.items():
        status = "FINDING" if result.status == "finding" else result.status
        head = f"  {STAGES[stage].format(oracle):<17}{status:<9}"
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
    asked = subject._asdict() | {"inputs": list(map(str, subject.inputs))}
    return json.dumps({"ok": not has_findings(results), **asked, **stages}, indent=2)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
