"""Counts the comparisons between the backends, and prints the counts at the end of a run."""

import collections

PROPERTY = "comparisons"


class Tally:
    """One test's. It reaches the summary as a property of the test's report, so from any worker."""

    def __init__(self):
        self.counts, self.architectures = {}, []

    def add(self, problem, direction, function, options):
        """`options` are those that the call was given."""
        if (architecture := f"{problem.shape[1:]} {problem.critic}") not in self.architectures:
            self.architectures.append(architecture)
        kind = options.get("kind")
        labels = {
            "direction": [direction],
            "function": [function.__name__],
            "kind": [kind if isinstance(kind, str) else "a Kind"] if kind else [],
            "loss": [getattr(loss, "__name__", loss)] if (loss := options.get("loss")) else [],
            "option": [
                *(name for name, value in options.items() if _is_chosen(name, value)),
                *(["pack"] if problem.critic.pack > 1 else []),
            ],
        }
        for key in (f"{group}: {label}" for group, found in labels.items() for label in found):
            self.counts[key] = self.counts.get(key, 0) + 1

    def as_property(self):
        return PROPERTY, {"counts": self.counts, "architectures": self.architectures}


def _is_chosen(name, value):
    defaults = {"method": "batch", "reduction": "mean", "detach": True}
    if name in defaults:
        return value != defaults[name]
    is_empty = value is None or (isinstance(value, tuple | dict) and not value)
    return not is_empty and name not in ("real", "fake", "kind", "loss", "backend", "params")


def pytest_terminal_summary(terminalreporter):
    reporter = terminalreporter
    reports = [report for outcome in ("passed", "failed") for report in reporter.stats.get(outcome, [])]
    found = [value for report in reports for name, value in report.user_properties if name == PROPERTY]
    counts = sum((collections.Counter(tally["counts"]) for tally in found), collections.Counter())
    if not counts:
        return
    groups = collections.defaultdict(dict)
    for key, count in sorted(counts.items()):
        group, _, label = key.partition(": ")
        groups[group][label] = count
    architectures = {name for tally in found for name in tally["architectures"]}
    reporter.section(
        f"{sum(groups['direction'].values()):,} comparisons on {len(architectures):,} architectures"
    )
    for group, labels in groups.items():
        reporter.line(f"{group}: {', '.join(f'{label} {count:,}' for label, count in labels.items())}")
