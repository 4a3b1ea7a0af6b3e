"""Which names a critic's Python code can read, learnt by watching it run."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from purepen._torch.settings import collector_off

_LIBRARIES = {
    "torch",
    "functorch",
    "numpy",
    "purepen",
    "sympy",
    "typing_extensions",
    *sys.stdlib_module_names,
} - {"__main__"}
_BY_COMPUTED_NAME = {"getattr", "vars", "globals", "__dict__", "attrgetter"}


@functools.cache
def is_library(module: str | None) -> bool:
    """Whether a module's own globals and classes can be taken to hold no state of the user's."""
    return (module or "").partition(".")[0] in _LIBRARIES


class Reads:
    """Every attribute name in the code that ran, and the globals of the user's share of it.

    Attributes:
        names: From all the code, torch's included.
        user_names: From the user's code alone.
        scopes: Each module namespace that the user's code ran in, with the names it may take from there.
        any_name: Whether the user's code computes attribute names, so that any attribute may be read.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()
        self.user_names: set[str] = set()
        self.scopes: dict[int, tuple[dict[str, Any], dict[str, None]]] = {}
        self.any_name = False
        self._seen: set[CodeType] = set()
        self._imports = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Code that merely interrupts, for an import or a garbage collection, does not count."""
        previous = sys.getprofile()
        with collector_off():
            sys.setprofile(self._note)
            try:
                yield
            finally:
                sys.setprofile(previous if callable(previous) else None)
                if hasattr(previous, "enable"):  # cProfile, which is no Python callable
                    previous.enable()  # type: ignore[union-attr]

    def _note(self, frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        if code.co_name == "_find_and_load":
            self._imports += {"call": 1, "return": -1}.get(event, 0)
        if event != "call" or self._imports or code in self._seen:
            return
        self._seen.add(code)
        module = frame.f_globals.get("__name__")
        names = [*code.co_names, *(const for const in code.co_consts if isinstance(const, str))]
        self.names.update(names)
        if not is_library(module):
            self.user_names.update(names)
            self.any_name = self.any_name or not _BY_COMPUTED_NAME.isdisjoint(code.co_names)
            scope = frame.f_globals
            read = scope if "globals" in code.co_names else code.co_names
            self.scopes.setdefault(id(scope), (scope, {}))[1].update(dict.fromkeys(read))
            for imported in _modules_named(names, scope.get("__package__") or ""):
                self.scopes.setdefault(id(imported), (imported, {}))[1].update(dict.fromkeys(names))


def _modules_named(names: list[str], package: str) -> list[dict[str, Any]]:
    """The namespaces of the user's modules that code with these names may import as it runs."""
    parts = package.split(".")
    prefixes = ["", *(".".join(parts[:depth]) + "." for depth in range(1, len(parts) + 1))]
    found = ((prefix + name).rstrip(".") for prefix in prefixes for name in names)
    return [vars(sys.modules[name]) for name in found if sys.modules.get(name) and not is_library(name)]
