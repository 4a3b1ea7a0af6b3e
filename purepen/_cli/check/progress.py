"""Say what `purepen check` is waiting for."""

import shutil
from typing import TextIO

LOADING = "loading the critic"
ACTIVITIES = {
    "critic": LOADING,
    "penalty": "computing the penalty",
    "norms": "measuring the gradient norms",
    "interaction": "testing whether samples interact",
    "merging": "trying to merge the backward passes",
    "cost": "timing it against the hand-written penalty",
    "oracle": "compiling and running the oracle, which can take a minute",
}


class Progress:
    """A terminal gets one line, which counts the seconds and is then erased. A log gets a line a stage."""

    def __init__(self, stream: TextIO, limit: int) -> None:
        self._stream, self._limit, self._shown = stream, limit, ""

    def show(self, stage: str, seconds: float) -> None:
        step = f"[{list(ACTIVITIES).index(stage) + 1}/{len(ACTIVITIES)}]"
        if self._stream.isatty():
            line = f"{step} {seconds:.0f} s of at most {self._limit}: {ACTIVITIES[stage]}"
            self._overwrite(line[: shutil.get_terminal_size().columns - 1])
        elif step != self._shown and ACTIVITIES[stage] != LOADING:  # bad usage is to stay one line
            print(step, ACTIVITIES[stage], file=self._stream, flush=True)
            self._shown = step

    def close(self) -> None:
        if self._stream.isatty():
            self._overwrite("")

    def _overwrite(self, line: str) -> None:
        if line != self._shown:
            print(f"\r{line:<{len(self._shown)}}", end="" if line else "\r", file=self._stream, flush=True)
            self._shown = line
