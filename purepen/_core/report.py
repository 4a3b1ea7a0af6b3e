"""What `crosscheck` found."""

import dataclasses
from typing import NamedTuple

TOLERANCE = 1e-7
"""Far above float64's rounding through two backward passes, and far below any real fault."""


class Row(NamedTuple):
    """One compared quantity. `error` is relative to its largest element; the rest is where it is worst."""

    name: str
    error: float
    position: tuple[int, ...]
    torch: float
    jax: float

    @property
    def ok(self) -> bool:
        return self.error <= TOLERANCE


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Print it for a table. It is true when the backends agree."""

    rows: tuple[Row, ...]
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return bool(self.rows) and all(row.ok for row in self.rows)

    @property
    def worst(self) -> Row | None:
        return max(self.rows, key=lambda row: row.error, default=None)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "agree" if self.ok else "DISAGREE" if self.rows else "could NOT be compared"
        lines = [f"torch and JAX {verdict} in float64 (tolerance {TOLERANCE:.0e})", *self._table()]
        if (worst := self.worst) is not None:
            place = f"{worst.name}{list(worst.position) if worst.position else ''}"
            lines.append(f"worst: {worst.error:.1e} at {place}: torch {worst.torch:.9g}, JAX {worst.jax:.9g}")
        return "\n".join([*lines, *self.notes])

    def _table(self, most: int = 20) -> list[str]:
        """The value and the input gradients, then the worst of the rest, in their own order."""
        shown = {*self.rows[:2], *sorted(self.rows[2:], key=lambda row: -row.error)[: most - 2]}
        width = max((len(row.name) for row in shown), default=0)
        lines = [
            f"  {row.name:<{width}}  {row.error:8.1e}  {'ok' if row.ok else 'DIFFERS'}"
            for row in self.rows
            if row in shown
        ]
        if hidden := len(self.rows) - len(lines):
            lines.append(f"  ... and {hidden} more, none worse (see .rows)")
        return lines
