"""Inductor takes seconds for each graph, so most tests of `compile=True` run the traced graph as it is."""

import contextlib
from unittest import mock

from purepen._torch.compat import private
from purepen._torch.compiled import engine, repeats, tracing


@contextlib.contextmanager
def left_out():
    """Yields the code of the graphs that would have been compiled."""
    handed = []
    _forget_compiled_calls()
    try:
        with mock.patch.object(
            private, "inductor_compile", lambda graph, *_: handed.append(graph.code) or graph
        ):
            yield handed
    finally:
        _forget_compiled_calls()


def _forget_compiled_calls():
    engine._entries.clear()
    repeats._repeats.clear()
    tracing.compiled.cache_clear()
